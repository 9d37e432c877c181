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
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

# Libraries that are given a guest's data run in frames with no origin, and so can reach neither the token nor
# the gateway. plotly.js compiles its WebGL code with `eval`.
FRAME_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'self' 'unsafe-eval'; "
    "style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'self'"
)

_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript"}
_FROM_DEBIAN = {
    "codemirror.css": "codemirror/lib/codemirror.css",
    "codemirror.js": "codemirror/lib/codemirror.js",
    "codemirror-python.js": "codemirror/mode/python/python.js",
    "codemirror-placeholder.js": "codemirror/addon/display/placeholder.js",
    "codemirror-brackets.js": "codemirror/addon/edit/matchbrackets.js",
    "codemirror-runmode.js": "codemirror/addon/runmode/runmode.js",
    "katex.js": "katex/katex.js",
    "marked.js": "marked/marked.umd.min.js",
    "xterm.css": "xterm/xterm.css",
    "xterm.js": "xterm/xterm.js",
    "xterm-fit.js": "xterm/addons/fit/xterm-addon-fit.js",
}
_LIBRARY_LIFETIME = 3600  # seconds that a browser may keep one


def _frontend() -> Path:
    """In a checkout, the files that are being edited; otherwise those that the wheel installed."""
    checkout = Path(__file__).parents[3] / "frontend"
    return (
        checkout
        if (checkout / "app.js").exists()
        else Path(str(importlib.resources.files("warmcell_frontend")))
    )


class _Console(Handler):
    def send_file(self, path: Path, policy: str = POLICY) -> None:
        self.set_header("Content-Type", f"{_TYPES[path.suffix]}; charset=utf-8")
        self.set_header("Content-Security-Policy", policy)
        self.finish(path.read_bytes())


class Page(_Console):
    @operation("The console", Access.ANYONE, "text/html")
    def get(self) -> None:
        if self.request.path.endswith("/"):
            self.send_file(_frontend() / "index.html")
        else:
            self.redirect(f"{self.gateway.settings.base_path}/")  # its links are relative


class Static(_Console):
    is_for_any_page = True  # our own frames ask with `Origin: null`

    @operation("A part of the console", Access.ANYONE, *_TYPES.values())
    def get(self, filename: str) -> None:
        ours = {path.name: path for path in _frontend().iterdir() if path.suffix in _TYPES}
        if filename in ours and filename != "index.html":
            self.send_file(ours[filename], FRAME_POLICY)
        elif library := self._library(filename):
            self.set_header("Cache-Control", f"max-age={_LIBRARY_LIFETIME}")
            self.send_file(library)
        else:
            raise NotFound(f"the console has no file {filename[:100]!r}")

    def _library(self, filename: str) -> Path | None:
        if filename == "plotly.js":
            return Path(str(importlib.resources.files("plotly"))) / "package_data/plotly.min.js"
        tools = toolchain.find(self.gateway.settings.home) if filename in _FROM_DEBIAN else None
        return tools / "usr/share/javascript" / _FROM_DEBIAN[filename] if tools else None
