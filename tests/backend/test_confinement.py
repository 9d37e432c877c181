"""No egress, and the jail around this backend's VMM."""

import psutil
import pytest

from warmcell.diagnostics.harness import harness
from warmcell.diagnostics.verify import CHECKS
from warmcell.machine import cgroup


@pytest.mark.parametrize("name", ["network", "dns", "vmm jail"])
async def test_the_guard_holds(template, name):
    with harness(template) as ours:
        assert await CHECKS[name](ours)


@pytest.mark.skipif(len(cgroup.parents()) < 3, reason="this host gives us no cgroups")
async def test_the_vmm_is_in_its_cgroups(kernel):
    vmm = psutil.Process(kernel.process.machine.jail.pid)
    family = {str(process.pid) for process in (vmm, *vmm.children(recursive=True))}
    for parent in cgroup.parents().values():
        assert family <= set((parent / str(vmm.pid) / "cgroup.procs").read_text().split())
