"""The chart, installed as an operator would install it."""

import contextlib
import dataclasses
import json
import secrets
import time

import containers
import httpx
from isolation import LOGS, start
from programs import run

from gateways import Server
from helpers import ROOT

CHART = ROOT / "deploy/chart"
PATIENCE = 600  # seconds for Kubernetes to do something. Only a test that is about to fail waits this long

# No spares, so that each VM on a node is a kernel's.
_VALUES = {
    "image": containers.WORKER,
    "settings": {"backend": "gvisor", "pool": 0, "lease": 30, "drain_grace": 3},
    "resources": {"requests": {"cpu": "100m", "memory": "1Gi", "ephemeral-storage": "1Gi"}},
}


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def listed(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))["items"]


def is_ready(thing):
    conditions = thing["status"].get("conditions", [])
    return any(one["type"] == "Ready" and one["status"] == "True" for one in conditions)


def eventually(condition):
    """As `wait_for`, for conditions that are slow to come about and costly to ask."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.5)
    return result


@contextlib.contextmanager
def namespace(level):
    """One in which Pod Security enforces `level`."""
    name = f"{level}-{secrets.token_hex(2)}"
    kubectl("create", "namespace", name)
    kubectl("label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")
    eventually(lambda: listed("serviceaccounts", "--namespace", name))
    try:
        yield name
    finally:
        with (LOGS / "events.log").open("a") as log:
            log.write(kubectl("events", "--namespace", name))
        kubectl("delete", "namespace", name, "--wait=false")


@dataclasses.dataclass(frozen=True)
class Worker:
    pod: str
    node: str
    url: str


class Release:
    def __init__(self, namespace, variables):
        self._here = ["--namespace", namespace]
        self._token = variables["WARMCELL_TOKEN"]
        self._followers = {}
        self.service = Server(f"http://warmcell.{namespace}.svc.cluster.local:8888", self._token)
        # A connection that is kept would go on reaching a worker that the Service has dropped.
        self.service.http.headers["Connection"] = "close"
        lines = "".join(f"{name}={value}\n" for name, value in variables.items())
        self.kubectl("create", "secret", "generic", "warmcell", "--from-env-file=/dev/stdin", input=lines)

    def kubectl(self, *arguments, **options):
        return kubectl(*self._here, *arguments, **options)

    def install(self, *changes):
        """Or upgrade. Each change is NAME=VALUE."""
        values = ["--values=-", *(f"--set={change}" for change in changes)]
        run(
            "helm", "upgrade", "--install", "warmcell", CHART, *self._here, *values, input=json.dumps(_VALUES)
        )
        self.workers()

    def uninstall(self):
        run("helm", "uninstall", "warmcell", *self._here, "--ignore-not-found")
        eventually(lambda: not self._pods())
        for pod, follower in self._followers.items():
            follower.wait(PATIENCE)
            log = (LOGS / f"{pod}.log").read_text()
            assert "Traceback" not in log, log
            assert self._token not in log

    def workers(self):
        """All of them, once they are ready, the old ones have gone and the Service has caught up."""
        workers = eventually(self._settled)
        eventually(self._is_served)
        return workers

    def holder_of(self, kernel):
        id = self.service.http.get(kernel).json()["warmcell"]["worker"]
        url = next(row["url"] for row in self.service.http.get("/api/workers").json() if row["id"] == id)
        return next(worker for worker in map(_worker, self._pods()) if worker.url == url)

    def straight_to(self, worker):
        return Server(worker.url, self._token)

    def _is_served(self):
        with contextlib.suppress(httpx.TransportError):
            return self.service.http.get("/readyz", timeout=5).is_success
        return False

    def _settled(self):
        (deployment,), pods = listed("deployments", *self._here), self._pods()
        for pod in pods:
            for container in pod["status"].get("containerStatuses", []):
                assert not container["restartCount"], container["lastState"]
        status, wanted = deployment["status"], deployment["spec"]["replicas"]
        is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        staying = [pod for pod in pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]]
        if is_current and status.get("updatedReplicas") == len(staying) == len(pods) == wanted:
            return list(map(_worker, pods))
        return None

    def _pods(self):
        """Their logs are copied from now on, as a Pod's goes with it."""
        pods = listed("pods", *self._here)
        for pod in pods:
            name = pod["metadata"]["name"]
            if pod["status"]["phase"] == "Running" and name not in self._followers:
                self._followers[name] = start(name, "kubectl", *self._here, "logs", "--follow", name)
        return pods


def _worker(pod):
    return Worker(
        pod["metadata"]["name"], pod["spec"].get("nodeName"), f"http://{pod['status'].get('podIP')}:8888"
    )


@contextlib.contextmanager
def installed(profile, variables, *changes):
    """In a namespace that allows no more than the profile claims to need."""
    with namespace(profile) as name:
        release = Release(name, variables)
        try:
            release.install(f"profile={profile}", *changes)
            yield release
        finally:
            release.uninstall()
