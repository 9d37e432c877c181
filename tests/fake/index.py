"""A package index on loopback, with wheels that are made to order."""

import functools
import http.server
import os
import threading
import zipfile


def make_wheel(folder, name, version, files=None, *, requires=(), command=None):
    """By default it has one module, which knows its `version`."""
    info = f"{name}-{version}.dist-info"
    files = {f"{name}/__init__.py": f"version = {version!r}\n", **(files or {})}
    headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {one}" for one in requires)]
    files[f"{info}/METADATA"] = "\n".join(["Metadata-Version: 2.1", *headers, "Provides-Extra: more", ""])
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    if command:
        files[f"{name}/cli.py"] = f"def main(): print('{name} {version}')\n"
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{command} = {name}.cli:main\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content)
    return path


class Index:
    """`env` points uv at it, and at no other. `requests` has the path of each that it has had."""

    def __init__(self, folder):
        self.requests = requests = []
        self.is_open = is_open = threading.Event()  # while it is clear, answers are held back
        self._folder = folder
        is_open.set()

        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                requests.append(self.path)
                is_open.wait()
                return super().send_head()

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
        )
        self._server.handle_error = lambda *_: None  # a client that was cancelled
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        self.env = {
            **{name: "" for name in os.environ if name.startswith(("PIP_", "UV_INDEX", "UV_EXTRA_INDEX"))},
            "PIP_CONFIG_FILE": os.devnull,
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": self.url,
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_open.set()
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, version, *arguments, **options):
        (folder := self._folder / name.replace("_", "-")).mkdir(exist_ok=True)
        make_wheel(folder, name, version, *arguments, **options)
