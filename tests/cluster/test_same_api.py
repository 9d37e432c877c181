"""One host's own tests, against two workers that take turns at the requests."""

import pytest

import clusters
from host.test_access import callers, test_who_may_call  # noqa: F401
from host.test_service import *  # noqa: F403
from warmcell.service.http.service import HttpService


@pytest.fixture(scope="module")
def gateway(ports, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with clusters.Cluster(folder, ports) as cluster:
        workers = [cluster.start("--e2b"), cluster.start("--e2b")]
        with clusters.balancer(folder, workers) as front:
            yield front


@pytest.fixture
async def service(gateway):
    service = HttpService(gateway.url, gateway.token)
    for model in await service.kernels():
        async with await service.get(model.id) as handle:
            await handle.remove()
    return service
