"""Tries every guard against the installed backend and image."""

from collections.abc import Awaitable, Callable

from warmcell.diagnostics import confinement, doctor, guards
from warmcell.diagnostics.harness import Harness, harness
from warmcell.diagnostics.report import Report, attempt
from warmcell.image.template import Template

CHECKS: dict[str, Callable[[Harness], Awaitable[str]]] = {
    "network": guards.network,
    "dns": guards.dns,
    "host files": guards.host_files,
    "host environment": guards.host_environment,
    "namespaces": guards.namespaces,
    "kernel modules": guards.kernel_modules,
    "fork bomb": guards.fork_bomb,
    "memory": guards.memory,
    "disk": guards.disk,
    "cpu timeout": guards.cpu_timeout,
    "leftovers": guards.leftovers,
    "vmm jail": confinement.vmm_jail,
    "clones": guards.clones,
}


async def verify(template: Template, announce: Callable[[str], None]) -> Report:
    checks = []
    with harness(template) as ours:
        for name, check in CHECKS.items():
            announce(name)
            checks.append(await attempt(name, check(ours)))
    return Report.of([*checks, doctor.caps()], template.name, template.backend.describe())
