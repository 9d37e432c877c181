"""The one interface to kernels, on this host or on a gateway."""

import sys

from warmcell.errors import HostError
from warmcell.service.base import Channels, KernelHandle, KernelService
from warmcell.settings import Settings

__all__ = ["Channels", "KernelHandle", "KernelService", "service_for"]


def service_for(settings: Settings) -> KernelService:
    """The gateway at `url`, or else this process. Only what that one needs is imported."""
    if settings.url:
        from warmcell.service.http.service import HttpService

        return HttpService(settings.url, settings.token)
    if sys.platform != "linux":
        raise HostError("VMs need Linux; from here, give the `url` and `token` of a gateway")
    from warmcell.service.local.embedded import EmbeddedService

    return EmbeddedService(settings)
