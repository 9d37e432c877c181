"""The names that we add to Jupyter's protocol."""

TABLE = "application/vnd.warmcell.table+json"
CHARTS = "application/vnd.warmcell.charts+json"
EXIT_CODE = "application/vnd.warmcell.exit-code+json"
E2B_DATA, E2B_CHART = "e2b/data", "e2b/chart"

WANTS_DATA = "warmcell.data"  # in a request's metadata. True asks for the first two, and "e2b" for E2B's
CELL_ENV = "warmcell.env"  # there too: the variables that are set while this cell runs

SERVICE_CALL = "__import__('warmcell_guest.services')"  # begins a cell whose result only the SDK sees

# See `agent.fs.share`.
FILE_REQUEST, FILE_REPLY, FILES_WRITTEN = (
    "warmcell_file_request",
    "warmcell_file_reply",
    "warmcell_files_written",
)
