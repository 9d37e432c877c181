"""The console's files. They hold nothing of anyone's, so they need no token."""

import importlib.resources
from pathlib import Path

from warmcell.errors import NotFound
from warmcell.image import toolchain
from warmcell.server.base import Handler
from warmcell.server.operations import Access, operation

# Whatever a guest gets into the page, the browser runs nothing of it and fetches nothing for it.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript"}
_EDITOR = {
    "codemirror.css": "lib/codemirror.css",
    "codemirror.js": "lib/codemirror.js",
    "codemirror-python.js": "mode/python/python.js",
    "codemirror-placeholder.js": "addon/display/placeholder.js",
    "codemirror-brackets.js": "addon/edit/matchbrackets.js",
}


def _frontend() -> Path:
    """In a checkout, the files that are being edited; otherwise those that the wheel installed."""
    checkout = Path(__file__).parents[3] / "frontend"
    return (
        checkout
        if (checkout / "app.js").exists()
        else Path(str(importlib.resources.files("warmcell_frontend")))
    )


class _Console(Handler):
    def send_file(self, path: Path) -> None:
        self.set_header("Content-Type", f"{_TYPES[path.suffix]}; charset=utf-8")
        self.set_header("Content-Security-Policy", POLICY)
        self.finish(path.read_bytes())


class Page(_Console):
    @operation("The console", Access.ANYONE, "text/html")
    def get(self) -> None:
        if self.request.path.endswith("/"):
            self.send_file(_frontend() / "index.html")
        else:
            self.redirect(f"{self.gateway.settings.base_path}/")  # its links are relative


class Static(_Console):
    @operation("A script or a style sheet of the console's", Access.ANYONE, "text/javascript", "text/css")
    def get(self, filename: str) -> None:
        files = {path.name: path for path in _frontend().iterdir() if path.suffix in (".js", ".css")}
        if tools := toolchain.find(self.gateway.settings.home):
            files |= {
                name: tools / "usr/share/javascript/codemirror" / path for name, path in _EDITOR.items()
            }
        if filename not in files:
            raise NotFound(f"the console has no file {filename[:100]!r}")
        self.send_file(files[filename])
