"""Each privilege profile runs cells, and gives up what values.yaml says that it does."""

import json
from pathlib import Path

import containers
import pytest
from release import eventually, installed, is_ready, kubectl, listed, namespace

from helpers import ROOT

FOR_JAILS = {"clone", "mount", "pivot_root", "sethostname", "umount2", "unshare"}


def users_and_cgroups(release, nodes):
    """Those of two kernels' VMs, once each has run a cell."""
    service = release.service
    with service.kernel() as first, service.kernel() as second:
        assert [service.execute(kernel, "6 * 7")["text"] for kernel in (first, second)] == ["42", "42"]
        vms = [vm for node in nodes.values() for vm in node.vms()]
        assert len(vms) == 2
        return {vm.uids().effective for vm in vms}, {Path(f"/proc/{vm.pid}/cgroup").read_text() for vm in vms}


@pytest.fixture(scope="module")
def privileged(variables):
    with installed("privileged", variables, "replicas=1") as release:
        yield release


def test_restricted_kernels_share_a_user_and_a_cgroup(nodes, variables):
    with installed("restricted", variables, "replicas=1") as release:
        users, cgroups = users_and_cgroups(release, nodes)
    assert (users, len(cgroups)) == ({1000}, 1)


def test_privileged_kernels_each_have_a_user_and_a_cgroup(nodes, privileged):
    users, cgroups = users_and_cgroups(privileged, nodes)
    assert (len(users - {0}), len(cgroups)) == (2, 2)


def test_a_privileged_kernel_outlasts_the_only_worker(privileged):
    (worker,), service = privileged.workers(), privileged.service
    with service.kernel() as kernel:
        service.execute(kernel, "kept = 42")
        privileged.kubectl("delete", "pod", worker.pod)
        privileged.workers()
        assert service.execute(kernel, "kept")["text"] == "42"


def always_allowed(profile):
    rules = [
        rule for rule in profile["syscalls"] if rule["action"] == "SCMP_ACT_ALLOW" and "args" not in rule
    ]
    return {name for rule in rules for name in rule["names"]}


def test_the_seccomp_profile_adds_to_the_runtimes_only_what_jails_need(nodes):
    container = {
        "name": "idle",
        "image": containers.WORKER,
        "command": ["sleep", "infinity"],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    with namespace("baseline") as name:
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "idle", "namespace": name},
            "spec": spec,
        }
        kubectl("create", "--filename=-", input=json.dumps(pod))
        (pod,) = eventually(lambda: list(filter(is_ready, listed("pods", "--namespace", name))))
        id = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        default = nodes[pod["spec"]["nodeName"]].spec_of(id)["linux"]["seccomp"]
    ours = json.loads((ROOT / "deploy/seccomp/warmcell.json").read_text())
    assert always_allowed(ours) - always_allowed(default) == FOR_JAILS
