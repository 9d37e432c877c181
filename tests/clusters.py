"""PostgreSQL and MinIO on loopback, and clusters of workers that use them.

As a script it starts the two servers in a folder, prints where they are, and stops them when its input ends.
"""

import ast
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import obstore
import psycopg
from obstore.store import S3Store
from websockets.exceptions import ConnectionClosed

import fake
from gateways import Gateway, Server
from helpers import DEADLINE, WARMCELL, wait_for
from listeners import free_port, postgresql, run_nginx

BUCKET, KEY_ID, SECRET_KEY = "warmcell", "tests", "not-a-secret"
COUNT = "n = 0\nwhile 'stop' not in files:\n    pass\n    n += 1\n    print(n)"  # for the fake backend
QUICK = {"cluster.held:LINGER": 0.2, "cluster.router:MEMORY": 0.1, "cluster.host:TICK": 0.05}


@contextlib.contextmanager
def minio(folder):
    """Gives its port. `scripts/setup cluster` installs it."""
    (folder / "minio" / BUCKET).mkdir(parents=True)
    port, log = free_port(), folder / "minio.log"
    env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(folder)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [Path(sys.prefix, "minio/bin/minio"), "server", f"--address=127.0.0.1:{port}", folder / "minio"]

    def is_ready():
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster", verify=False).is_success
        return False

    with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as server:
        try:
            wait_for(is_ready)
            yield port
        finally:
            server.kill()


@contextlib.contextmanager
def servers(folder):
    """Gives the ports of the database and of the store."""
    with postgresql(folder) as database, minio(folder) as store:
        yield database, store


def variables(name, key, database_port, store_port):
    """With an endpoint and keys, no client asks a metadata address for any."""
    return {
        "WARMCELL_DATABASE_URL": f"postgresql://ada@127.0.0.1:{database_port}/{name}",
        "WARMCELL_STORE_URL": f"s3://{BUCKET}/{name}",
        "WARMCELL_HOST_KEY": key,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{store_port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "local",
    }


def new_database(port):
    name = f"cluster_{secrets.token_hex(4)}"
    with psycopg.connect(f"postgresql://ada@127.0.0.1:{port}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return name


class Cable:
    """Leads to a port on loopback. Cut, it breaks every connection; stalled, it only holds their bytes."""

    def __init__(self, target):
        self._target, self._is_cut, self._flowing, self._open = target, False, threading.Event(), set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True
        for end in list(self._open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def stall(self):
        self._flowing.clear()

    def mend(self):
        self._is_cut = False
        self._flowing.set()

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if self._is_cut:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._target))
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._open.add(ends[0])
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with source, contextlib.suppress(OSError):
            try:
                while data := source.recv(1 << 20):
                    self._flowing.wait()
                    sink.sendall(data)
            finally:
                self._open.discard(source)
                sink.shutdown(socket.SHUT_RDWR)


class Worker(Gateway):
    """It has cables of its own, to the `database` and to the `store`."""

    _is_draining = False

    def __init__(self, cluster, folder, *flags, constants=None, home=None, real=False, key=None, **options):
        folder.mkdir(exist_ok=True)
        self.folder, self.cluster, port = folder, cluster, free_port()
        self.database, self.store = self._cables = [Cable(target) for target in cluster.ports]
        env = os.environ | variables(cluster.name, key or cluster.key, self.database.port, self.store.port)
        env["WARMCELL_HOME"] = str(home or folder / "home")
        changes = [f"{name}={value}" for name, value in (constants or {}).items()]
        flags = f"--port={port}", f"--advertise-url=http://127.0.0.1:{port}", *flags
        program = WARMCELL if real else [*fake.WARMCELL, *changes]
        super().__init__(folder, *flags, program=program, launch={"env": env}, **options)
        self.id = (self.state_dir / "worker/worker-id").read_text()

    def begin_drain(self):
        self._is_draining = True
        self.process.terminate()

    def stop(self):
        """Idempotent."""
        if self._cables:
            for cable in self._cables:
                cable.mend()
            if self._is_draining:  # a second signal might come after its handlers have gone
                self.process.wait(DEADLINE)
            self.__exit__()
            for cable in self._cables:
                cable.close()
            self._cables = []

    def tokens(self, *arguments):
        return self.cluster.run("token", *arguments)

    def has_copy(self, kernel):
        return (self.state_dir / "worker/kernels" / kernel.rpartition("/")[2]).exists()


class Cluster:
    """A database and a prefix of its own. Leaving it stops its workers."""

    def __init__(self, folder, ports):
        self.folder, self.ports, self.workers = folder, ports, []
        self.name, self.key = new_database(ports[0]), secrets.token_hex(32)
        self.bucket = S3Store(
            BUCKET,
            prefix=self.name,
            endpoint=f"http://127.0.0.1:{ports[1]}",
            region="local",
            access_key_id=KEY_ID,
            secret_access_key=SECRET_KEY,
            client_options={"allow_http": True},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            for worker in self.workers:
                stack.callback(worker.stop)
                stack.callback(
                    lambda worker=worker: print(worker.folder.name, worker.log.read_text()[-6000:])
                )

    def start(self, *flags, folder=None, constants=None, **options):
        """It returns once those that are running know of it."""
        options["constants"] = QUICK | (constants or {})
        worker = Worker(self, folder or self.folder / f"worker-{len(self.workers)}", *flags, **options)
        for other in self.workers:
            if other.process.poll() is None:
                other.http.get("/api/workers")
        self.workers.append(worker)
        return worker

    def attempt(self, *arguments, program=fake.WARMCELL, **env):
        ours = variables(self.name, self.key, *self.ports) | {"WARMCELL_HOME": str(self.folder / "home")}
        command = list(map(str, [*program, *arguments]))
        return subprocess.run(
            command, env=os.environ | ours | env, capture_output=True, text=True, timeout=5 * DEADLINE
        )

    def run(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def sql(self, statement, *values):
        url = variables(self.name, self.key, *self.ports)["WARMCELL_DATABASE_URL"]
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def objects(self, prefix=None):
        """The size of each, by name."""
        return {one["path"]: one["size"] for page in obstore.list(self.bucket, prefix) for one in page}

    def holder(self, kernel):
        [(holder,)] = self.sql("SELECT holder FROM placements WHERE kernel = %s", kernel.rpartition("/")[2])
        return holder

    def put_away(self, server, kernel):
        """Suspend a kernel, and wait until no worker holds it."""
        assert server.http.post(f"{kernel}/suspend").is_success
        wait_for(lambda: not self.holder(kernel))


@contextlib.contextmanager
def balancer(folder, workers):
    """nginx, which sends each request to the next worker. It gives what has a Gateway's methods."""
    first = workers[0]
    upstream = "".join(f"server {worker.url.removeprefix('http://')};" for worker in workers)
    http = f"""client_max_body_size 0; upstream workers {{ {upstream} }}
        map $http_upgrade $upgrading {{ default upgrade; '' close; }}"""
    location = """location / {
        proxy_pass http://workers; proxy_http_version 1.1; proxy_read_timeout 1h;
        proxy_buffering off; proxy_request_buffering off; proxy_set_header Host $http_host;
        proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $upgrading;
    }"""
    with run_nginx(folder, location, http) as url:
        front = Server(url, first.token)
        front.tokens = first.tokens
        front.owner = lambda *arguments: Server(front.url, first.tokens("create", *arguments))
        yield front


def value(server, kernel, code):
    """The value of a cell's last line, once a worker will run it."""

    def answer():
        found = server.http.post(f"{kernel}/execute", json={"code": code})
        return None if found.status_code == 503 else found.json()

    execution = wait_for(answer)
    assert execution.get("status") == "ok", execution
    return execution["text"] and ast.literal_eval(execution["text"])


def details(server, kernel):
    return server.http.get(kernel).raise_for_status().json()["warmcell"]


def whole_cell(channels, request):
    """What it prints from here on, until it ends or the connection does; and whether it has ended."""
    printed = ""
    with contextlib.suppress(ConnectionClosed):
        while (message := channels.receive())["content"].get("execution_state") != "idle" or (
            message["parent_header"].get("msg_id") != request
        ):
            printed += message["content"].get("text", "")
        return printed, True
    return printed, False


if __name__ == "__main__":
    with servers(Path(sys.argv[1])) as ports:
        clusters = [
            variables(new_database(ports[0]), secrets.token_hex(32), *ports) for _ in range(int(sys.argv[2]))
        ]
        print(json.dumps(clusters), flush=True)
        sys.stdin.read()
