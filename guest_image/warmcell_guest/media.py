"""The media types of our own results."""

TABLE = "application/vnd.warmcell.table+json"
CHARTS = "application/vnd.warmcell.charts+json"
EXIT_CODE = "application/vnd.warmcell.exit-code+json"

WANTS_DATA = "warmcell.data"  # in a request's metadata, asks for the first two
