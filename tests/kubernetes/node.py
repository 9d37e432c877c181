"""One node: containerd, a kubelet and kube-proxy. Run as a program, this is the node's own side."""

import contextlib
import json
import resource
import shutil
import signal
import socket
import sys
from pathlib import Path

import containers
import control_plane
import isolation
import network
import programs
import psutil
import tomli_w
from isolation import flags, start
from programs import run

from helpers import ROOT, vmms, wait_for

_SOCKET = Path("/run/containerd/containerd.sock")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "fd", "stdin", "stdout", "stderr")

# A kubelet insists on these, and they are the whole machine's. It is shown files that only say so.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


class Node:
    """As the lab sees it."""

    def __init__(self, number, launcher):
        self.number, self.name, self._launcher = number, f"node{number}", launcher

    def check_alive(self):
        assert self._launcher.poll() is None, f"{self.name} has stopped"

    def vms(self):
        """Those that run on it, whatever Kubernetes or a worker may believe."""
        return vmms(self._launcher.pid)

    def spec_of(self, container):
        """What containerd has asked runc to run."""
        (first,) = psutil.Process(self._launcher.pid).children()
        tasks = Path(f"/proc/{first.pid}/root/run/containerd/io.containerd.runtime.v2.task/k8s.io")
        return json.loads((tasks / container / "config.json").read_text())

    @contextlib.contextmanager
    def cut_off(self):
        network.set_port(self.number, "down")
        try:
            yield
        finally:
            network.set_port(self.number, "up")


@contextlib.contextmanager
def running(number):
    with isolation.apart(f"node{number}", [sys.executable, __file__, number]) as launcher:
        node = Node(number, launcher)
        wait_for(lambda: node.check_alive() or _folder_of(number).exists())
        network.plug_in(number, launcher.pid)
        yield node


def _folder_of(number):
    return isolation.FOLDER / f"node{number}"


def _hide_the_host(folder):
    for name in ("lib", "log"):
        (folder / name).mkdir()
        run("mount", "--bind", folder / name, f"/var/{name}")

    # A privileged Pod gets all of its node's devices. These have no disk, vsock or KVM among them.
    dev = folder / "dev"
    dev.mkdir()
    isolation.mount_memory(dev)
    run("cp", "--archive", *(f"/dev/{name}" for name in _DEVICES), dev)
    for name in ("pts", "shm"):
        (dev / name).mkdir()
    run("mount", "--types=devpts", "--options=newinstance,ptmxmode=666", "devpts", dev / "pts")
    (dev / "ptmx").symlink_to("pts/ptmx")
    (dev / "kmsg").symlink_to("null")
    run("mount", "--move", dev, "/dev")

    for name in ("fs", "kernel", "vm"):
        run("mount", "--bind", "--read-only", f"/proc/sys/{name}", f"/proc/sys/{name}")
    for name, value in _SYSCTLS.items():
        isolation.cover(f"/proc/sys/{name}", f"{value}\n")
    run("mount", "--make-rshared", "/")  # with its Pods: `unshare` has already parted it from the lab


def _start_containerd(number, folder):
    addresses = {
        "type": "host-local",
        "subnet": network.pods_of(number),
        "routes": [{"dst": network.EVERYTHING}],
    }
    bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    (folder / "cni").mkdir()
    _write(folder / "cni/lab.conflist", cniVersion="1.0.0", name="lab", plugins=[bridge])
    cri = {
        "sandbox_image": containers.PAUSE,
        "restrict_oom_score_adj": True,  # lowering a score needs CAP_SYS_RESOURCE, which the host may lack
        "cni": {"bin_dir": str(programs.DEBIAN / "usr/lib/cni"), "conf_dir": str(folder / "cni")},
    }
    config = {
        "version": 2,
        "disabled_plugins": ["io.containerd.internal.v1.opt"],  # it would write in /opt
        "plugins": {"io.containerd.grpc.v1.cri": cri},
    }
    (folder / "containerd.toml").write_text(tomli_w.dumps(config))
    start(f"node{number}-containerd", "containerd", "--config", folder / "containerd.toml")
    wait_for(_SOCKET.exists)
    for archive in containers.ARCHIVES.iterdir():
        run("ctr", "--namespace=k8s.io", "images", "import", archive)


def _start_kubelet(number, folder):
    profiles = Path("/var/lib/kubelet/seccomp")
    profiles.mkdir(parents=True)
    shutil.copy(ROOT / "deploy/seccomp/warmcell.json", profiles)
    config = _write(
        folder / "kubelet.json",
        apiVersion="kubelet.config.k8s.io/v1beta1",
        kind="KubeletConfiguration",
        address=network.address_of(number),
        authentication={"x509": {"clientCAFile": str(control_plane.AUTHORITY)}},
        containerRuntimeEndpoint=f"unix://{_SOCKET}",
        clusterDNS=[network.LAB],
        clusterDomain="cluster.local",
        resolvConf="",
        failCgroupV1=False,
        # These leave the host as it is.
        protectKernelDefaults=True,
        makeIPTablesUtilChains=False,
        oomScoreAdj=0,
        maxOpenFiles=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        volumePluginDir=str(folder / "flex"),
        # The disk is the host's, and may be nearly full. An image that was removed could not be pulled again.
        imageGCHighThresholdPercent=100,
        evictionHard={"nodefs.available": "100Mi"},
    )
    own = flags(kubeconfig=control_plane.kubeconfig_of(number), node_ip=network.address_of(number))
    start(f"node{number}-kubelet", "kubelet", "--config", config, *own)


def _start_proxy(number, folder):
    config = _write(
        folder / "proxy.json",
        apiVersion="kubeproxy.config.k8s.io/v1alpha1",
        kind="KubeProxyConfiguration",
        clientConnection={"kubeconfig": str(control_plane.ADMIN)},
        mode="nftables",
        clusterCIDR=network.PODS,
        # These leave the host as it is.
        oomScoreAdj=0,
        conntrack={"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    )
    start(f"node{number}-proxy", "kube-proxy", "--config", config)


def _write(path, **config):
    path.write_text(json.dumps(config))
    return path


def _serve(number):
    isolation.settle_in(f"node{number}")
    folder = _folder_of(number)
    folder.mkdir()  # which tells the lab that it may plug us in
    _hide_the_host(folder)
    wait_for(lambda: "eth0" in dict(socket.if_nameindex()).values())
    network.configure(number)
    _start_containerd(number, folder)
    _start_kubelet(number, folder)
    _start_proxy(number, folder)
    signal.pause()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
