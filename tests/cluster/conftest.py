"""Workers in processes of their own, with a real PostgreSQL and MinIO.

Only test_real_kernels.py has VMs. The rest are of the workers' own logic, and use the fake backend.
"""

import contextlib
import dataclasses

import pytest

import clusters
from warmcell.cluster.shared import open_cluster
from warmcell.settings import Settings


@pytest.fixture(scope="session")
def ports(tmp_path_factory):
    with clusters.servers(tmp_path_factory.mktemp("servers")) as started:
        yield started


@pytest.fixture
def cluster(ports, tmp_path):
    with clusters.Cluster(tmp_path, ports) as made:
        yield made


@pytest.fixture
def join(cluster, monkeypatch):
    """Opens the cluster in this process, for a new `home` each time."""
    for name, value in clusters.variables(cluster.name, cluster.key, *cluster.ports).items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        yield lambda home: stack.enter_context(open_cluster(dataclasses.replace(Settings.load(), home=home)))
