"""Workers in processes of their own, with a real PostgreSQL and MinIO.

Only test_real_kernels.py has VMs. The rest are of the workers' own logic, and use the fake backend.
"""

import pytest

import clusters


@pytest.fixture(scope="session")
def ports(tmp_path_factory):
    with clusters.servers(tmp_path_factory.mktemp("servers")) as started:
        yield started


@pytest.fixture
def cluster(ports, tmp_path):
    with clusters.Cluster(tmp_path, ports) as made:
        yield made
