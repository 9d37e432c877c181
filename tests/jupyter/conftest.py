import contextlib

import pytest
from jupyter_client.manager import KernelManager
from jupyter_client.session import Session

from helpers import DEADLINE


@pytest.fixture
def launch(template, tmp_path):
    """Starts the `warmcell` kernelspec as a blocking client would, with settings in its `config`."""
    with contextlib.ExitStack() as stack:

        def launch(config=None, cwd=tmp_path, **traits):
            manager = KernelManager(kernel_name="warmcell", **traits)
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
