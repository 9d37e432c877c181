"""The names that we add to Jupyter's protocol."""

TABLE = "application/vnd.warmcell.table+json"
CHARTS = "application/vnd.warmcell.charts+json"
EXIT_CODE = "application/vnd.warmcell.exit-code+json"

WANTS_DATA = "warmcell.data"  # in a request's metadata, asks for the first two

# See `agent.fs.share`.
FILE_REQUEST, FILE_REPLY, FILES_WRITTEN = (
    "warmcell_file_request",
    "warmcell_file_reply",
    "warmcell_files_written",
)
