"""PostgreSQL and MinIO, on the lab's own address, where both nodes reach them."""

import secrets
import socket
import sys
from pathlib import Path

from isolation import FOLDER, start
from network import EVERYTHING, LAB
from programs import environment, run

from helpers import wait_for


def start_all():
    """Gives the variables with which a worker finds them."""
    variables = _start_postgresql() | _start_minio()
    wait_for(lambda: _listens(5432) and _listens(9000))
    return variables


def _start_postgresql():
    unpacked, pattern = Path(sys.prefix, "postgresql"), "usr/lib/postgresql/*/bin"
    folder, *_ = *unpacked.glob(pattern), *Path("/").glob(pattern)
    data = FOLDER / "postgresql"
    not_root = ["unshare", "--map-user=65534", "--map-group=65534"]  # or it refuses to run
    env = environment() | {"LD_LIBRARY_PATH": str(unpacked / "usr/lib/x86_64-linux-gnu")}
    run(*not_root, folder / "initdb", "--no-sync", "--username=warmcell", "--encoding=UTF8", data, env=env)
    (data / "pg_hba.conf").write_text(f"host all all {EVERYTHING} trust\n")
    start("postgresql", *not_root, folder / "postgres", "-D", data, "-h", LAB, "-k", "", env=env)
    return {"WARMCELL_DATABASE_URL": f"postgresql://warmcell@{LAB}/postgres"}


def _start_minio():
    data, password = FOLDER / "minio", secrets.token_hex(16)
    (data / "kernels").mkdir(parents=True)
    env = environment() | {
        "HOME": str(FOLDER),
        "MINIO_ROOT_USER": "warmcell",
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    start("minio", Path(sys.prefix, "minio/bin/minio"), "server", f"--address={LAB}:9000", data, env=env)
    return {
        "WARMCELL_STORE_URL": "s3://kernels/lab",
        "AWS_ENDPOINT_URL": f"http://{LAB}:9000",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "warmcell",
        "AWS_SECRET_ACCESS_KEY": password,
    }


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LAB, port)) == 0
