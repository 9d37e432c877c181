"""What the chart renders, and what the API server makes of that. No Pod runs."""

import json
import subprocess

import pytest
import yaml
from programs import run
from release import CHART, namespace

from warmcell.settings import Settings

EVERYTHING = {
    "imagePullSecrets": [{"name": "registry"}],
    "settings": {"base_path": "warmcell/", "drain_grace": 7.5},
    "securityContext": {"supplementalGroups": [993]},
    "autoscaling": {"maxReplicas": 5},
    "networkPolicy": {"from": [], "egress": [{"ports": [{"port": 5432}]}]},
    "nodeSelector": {"pool": "kernels"},
    "tolerations": [{"key": "kernels", "operator": "Exists"}],
}


def template(values):
    command = ["helm", "template", "team", CHART, "--namespace=lab", "--values=-"]
    return subprocess.run(
        command, input=json.dumps({"image": "warmcell:1"} | values), capture_output=True, text=True
    )


def rendered(**values):
    """By kind."""
    done = template(values)
    assert done.returncode == 0, done.stderr
    return {thing["kind"]: thing for thing in yaml.safe_load_all(done.stdout)}


def pod_of(things):
    return things["Deployment"]["spec"]["template"]["spec"]


def try_to_create(name, *things):
    for thing in things:
        thing["metadata"]["namespace"] = name
    command = [
        "kubectl",
        "create",
        "--dry-run=server",
        "--validate=strict",
        "--warnings-as-errors",
        "--filename=-",
    ]
    return subprocess.run(command, input=yaml.safe_dump_all(things), capture_output=True, text=True)


@pytest.fixture(scope="module")
def restricted(api_server):
    with namespace("restricted") as name:
        yield name


def test_helm_finds_nothing_to_warn_of():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--set=image=warmcell:1")


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_api_server_takes_all_of_it(restricted, values):
    things = rendered(**values)
    done = try_to_create(restricted, *things.values())
    assert done.returncode == 0, done.stderr
    assert set(things) >= {"Deployment", "NetworkPolicy", "PodDisruptionBudget", "Service"}
    assert done.stdout.count("created") == len(things)


@pytest.mark.parametrize(("profile", "is_admitted"), [("restricted", True), ("privileged", False)])
def test_pod_security_admits_only_the_restricted_profile(restricted, profile, is_admitted):
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "one"},
        "spec": pod_of(rendered(profile=profile)),
    }
    done = try_to_create(restricted, pod)
    assert (done.returncode == 0, "violates PodSecurity" in done.stderr) == (is_admitted, not is_admitted)


def test_a_worker_reads_the_settings_as_they_were_given(monkeypatch):
    given = {
        "max_stored_mib": 2_000_000,
        "idle_suspend": 0.5,
        "pool": 0,
        "e2b": True,
        "sizes": [512, "8192x4"],
    }
    (container,) = pod_of(rendered(settings=given | {"allowed_hosts": ["kernels.example.com"]}))["containers"]
    for variable in container["env"]:
        if variable["name"] not in ("POD_IP", "WARMCELL_ADVERTISE_URL"):
            monkeypatch.setenv(variable["name"], variable["value"])
    settings, expected = Settings.load(), Settings.load(given)
    assert [getattr(settings, name) for name in given] == [getattr(expected, name) for name in given]
    assert set(settings.allowed_hosts) == {
        "kernels.example.com",
        *(f"team-warmcell{rest}" for rest in ("", ".lab", ".lab.svc", ".lab.svc.cluster.local")),
    }


def test_the_probes_and_the_grace_period_follow_the_settings():
    pod = pod_of(rendered(**EVERYTHING, handoverSeconds=100))
    (container,) = pod["containers"]
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/warmcell/healthz", "/warmcell/healthz", "/warmcell/readyz"]
    assert (
        pod["terminationGracePeriodSeconds"]
        == container["lifecycle"]["preStop"]["sleep"]["seconds"] + 8 + 100
    )


def test_the_default_grace_period_allows_for_the_default_drain():
    given = rendered(settings={"drain_grace": Settings().drain_grace})
    assert (
        pod_of(rendered())["terminationGracePeriodSeconds"] == pod_of(given)["terminationGracePeriodSeconds"]
    )


def test_an_upgrade_leaves_the_count_of_workers_to_an_autoscaler():
    fixed, scaled = rendered(replicas=3), rendered(replicas=3, autoscaling={"maxReplicas": 9})
    assert (fixed["Deployment"]["spec"]["replicas"], "HorizontalPodAutoscaler" in fixed) == (3, False)
    assert "replicas" not in scaled["Deployment"]["spec"]
    spec = scaled["HorizontalPodAutoscaler"]["spec"]
    assert (spec["minReplicas"], spec["maxReplicas"]) == (3, 9)


def test_with_no_clients_the_policy_admits_only_workers():
    """An empty `from` would admit everyone."""
    things = rendered(**EVERYTHING)
    policy, workers = things["NetworkPolicy"]["spec"], things["Deployment"]["spec"]["selector"]
    assert policy["ingress"] == [{"ports": [{"port": 8888}], "from": [{"podSelector": workers}]}]
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    assert [rule["ports"][0]["port"] for rule in policy["egress"]] == [8888, 53, 5432]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": ""}, "set image to"),
        ({"profile": "baseline"}, "profile"),
        ({"replica": 3}, "replica"),
        ({"settings": {"token": "abc"}}, "put it in the Secret, as WARMCELL_TOKEN"),
        ({"settings": {"port": 80}}, "settings.port is the chart's to set"),
        ({"settings": {"tls_cert": "/a.pem"}}, "end TLS at your ingress"),
        ({"settings": {"services": {"db": "tcp://db:5432"}}}, "services"),
    ],
)
def test_values_that_cannot_work_are_refused(values, complaint):
    done = template(values)
    assert done.returncode == 1
    assert complaint in done.stderr
