"""One host's own tests, against two workers that take turns at the requests."""

import pytest

import clusters
from host.test_access import callers, test_who_may_call  # noqa: F401
from host.test_console_routes import *  # noqa: F403
from host.test_e2b_routes import (  # noqa: F401
    ada,
    owners,
    test_a_create_that_is_tried_again_makes_one_sandbox,
    test_a_paused_one_is_kept_for_its_retention,
    test_an_upload_that_is_cut_short_leaves_the_old_file,
    test_only_traffic_wakes_a_sandbox_and_only_if_it_asked,
    test_pages,
    test_who_may_call_into_a_sandbox,
    test_who_may_call_the_control_plane,
)
from host.test_service import *  # noqa: F403
from warmcell.service.http.service import HttpService


@pytest.fixture(scope="module")
def gateway(ports, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with clusters.Cluster(folder, ports) as cluster:
        workers = [cluster.start("--e2b", constants={"server.e2b.sandboxes:_GRACE": 0}) for _ in range(2)]
        with clusters.balancer(folder, workers) as front:
            yield front


@pytest.fixture
async def service(gateway):
    service = HttpService(gateway.url, gateway.token)
    for model in await service.kernels():
        async with await service.get(model.id) as handle:
            await handle.remove()
    return service
