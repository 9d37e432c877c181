import contextlib

import pytest
from jupyter_client.manager import KernelManager
from jupyter_client.session import Session

from helpers import DEADLINE
from warmcell.protocol import kernelspec


@pytest.fixture
def launch(template, tmp_path):
    """Starts the `warmcell` kernelspec as a blocking client would, with settings in its `config`."""
    with contextlib.ExitStack() as stack:

        def launch(config=None, cwd=tmp_path, *, by_launcher=False, **traits):
            manager = KernelManager(kernel_name="warmcell", **traits)
            if by_launcher:
                flags = {name: str(value) for name, value in config.items()}
                manager.kernel_spec.argv, manager.kernel_spec.metadata = kernelspec.spec(**flags)["argv"], {}
            else:
                manager.kernel_spec.metadata["kernel_provisioner"]["config"] = config or {}
            manager.start_kernel(cwd=str(cwd))
            stack.callback(lambda: manager.has_kernel and manager.shutdown_kernel(now=True))
            return manager, connect(manager)

        def connect(manager):
            # Its own session: that is its ZMQ identity, and two clients cannot share one.
            client = manager.client(session=Session(key=manager.session.key))
            client.start_channels()
            stack.callback(client.stop_channels)
            client.wait_for_ready(DEADLINE)
            return client

        launch.connect = connect
        yield launch


@pytest.fixture(params=["provisioner", "launcher", "remote"])
def begin(request, launch, tmp_path):
    """Starts a notebook's kernel in a folder, in each way that shares it."""
    config = {}
    if request.param == "remote":
        gateway = request.getfixturevalue("gateway")
        config = {"url": gateway.url, "token": gateway.token}
    by_launcher = request.param == "launcher"
    return lambda folder=tmp_path, **more: launch(config | more, cwd=folder, by_launcher=by_launcher)
