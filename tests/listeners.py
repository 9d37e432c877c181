"""Servers on loopback, for a kernel's doors to lead to."""

import contextlib
import datetime
import getpass
import hashlib
import http.server
import json
import os
import re
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from helpers import ROOT, wait_for

CSV = b"city,people\nOslo,700000\nBergen,290000\n"


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        self.accepted = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.accepted += 1
        return True

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Echo(_Listener):
    """`endings` has how each connection has ended: "end" or "reset"."""

    def __init__(self):
        super().__init__(self._serve)
        self.url = f"tcp://{self.address}"
        self.endings = []

    def _serve(self, connection, *_):
        try:
            while data := connection.recv(1 << 16):
                connection.sendall(data)
            self.endings.append("end")
        except ConnectionError:
            self.endings.append("reset")


class Web(_Listener):
    """Answers with CSV. `requests` has each one's method, target and headers.

    `?to=` redirects, `?header=NAME` repeats that header, and a body is answered with its SHA-256.
    With a `folder` it speaks TLS, as `localhost`, and `ca` is its certificate.
    """

    def __init__(self, folder=None):
        super().__init__(_Page)
        self.requests = []
        self.host = f"localhost:{self.port}"
        self.url = f"{'https' if folder else 'http'}://{self.host}"
        if folder:
            self.ca = self_signed(folder / "server.pem")
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(folder / "server.pem")
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)


class _Page(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.requests.append((self.command, self.path, self.headers))
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        sent = b"".join(self.read_body())
        body = json.dumps(hashlib.sha256(sent).hexdigest()).encode() if sent else CSV
        repeated = self.headers.get(query.get("header", ""), "nothing")
        self.send_response(302 if "to" in query else 200, repeated)
        self.send_header("Content-Length", len(body))
        self.send_header("Location", query.get("to", "/"))
        self.send_header("X-Repeated", repeated)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_DELETE = answer

    def read_body(self):
        yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            yield self.rfile.read(size + 2)[:-2]
            if not size:
                return

    def log_message(self, *_):
        pass


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(1)
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(
        x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False
    )
    pem = serialization.Encoding.PEM
    certificate = unsigned.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate + secret)
    return certificate.decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def postgresql(folder):
    """Gives its port. It has the user `ada`, who needs no password. scripts/setup unpacks it, if need be."""
    unpacked = Path(sys.prefix, "postgresql")
    pattern = "usr/lib/postgresql/*/bin/initdb"
    initdb, *_ = *unpacked.glob(pattern), *Path("/").glob(pattern)
    # It will not run as root, so it is told that we are `nobody`.
    run = ["bwrap", "--unshare-user", "--uid", "65534", "--dev-bind", "/", "/", "--die-with-parent"]
    run *= getpass.getuser() == "root"
    env = os.environ | {"LD_LIBRARY_PATH": str(unpacked / "usr/lib/x86_64-linux-gnu"), "LC_ALL": "C"}
    data, port, log = folder / "postgresql", free_port(), folder / "postgresql.log"
    subprocess.run(
        [*run, initdb, "--no-sync", "-Uada", "-Atrust", "-EUTF8", data],
        env=env,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    command = [*run, initdb.with_name("postgres"), "-D", data, "-h127.0.0.1", f"-p{port}", "-k", ""]
    with log.open("w") as file, subprocess.Popen(command, env=env, stderr=file) as server:
        try:
            wait_for(lambda: "ready to accept" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield port
        finally:
            server.terminate()


def nginx(folder, upstream):
    """A proxy to one gateway, with the `location` from the manual."""
    location = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)[1]
    return run_nginx(folder, location.replace("http://127.0.0.1:8888", upstream))


@contextlib.contextmanager
def run_nginx(folder, location, http=""):
    """Run nginx with one server, and give its URL. `http` has more directives for that block."""
    (folder := folder / "nginx").mkdir()  # as root, it gives this folder away
    port = free_port()
    paths = "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths}"
        f"{http} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    program = Path(sys.prefix, "nginx/usr/sbin/nginx")
    with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_for(lambda: (folder / "pid").exists() or process.poll())
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
