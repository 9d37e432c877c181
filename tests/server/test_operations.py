"""What an operator sees, and clients that we did not write."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateways import Gateway
from helpers import ROOT, wait_for


def test_metrics_logs_and_the_audit_log(template, tmp_path):
    with Gateway(tmp_path, "--pool", 1) as gateway:
        ada, bob = gateway.owner("ada"), gateway.owner("bob")
        wait_for(lambda: gateway.metric("warmcell_pool_warm_spares"))
        kernel = ada.create(env={"KERNEL_KEY": "secret-value"})
        ada.execute(kernel, "raise Exception('secret-code')")
        ada.http.post(f"{kernel}/suspend")
        with ada.channels(kernel) as channels:
            channels.printed(channels.execute("'secret-code'"))
        ada.http.post(f"{kernel}/suspend")
        bob.http.delete(kernel, params={"token": bob.token})
        ada.http.get(f"{kernel}/files/x%0A%7B%22forged%22%3A1%7D/..%2F")
        address = urllib.parse.urlsplit(gateway.url)
        with socket.create_connection((address.hostname, address.port)) as garbled:
            garbled.sendall(f"GET / HTTP/1.1\r\nAuthorization token {ada.token}\r\n\r\n".encode())
            garbled.recv(1)
        families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    counts = [
        metrics[f"warmcell_{step}_seconds_count",] for step in ("start", "suspend", "resume", "execute")
    ]
    assert (counts, metrics["warmcell_pool_hits_total",]) == ([1, 2, 1, 2], 1)
    assert [metrics["warmcell_kernels", state] for state in ("running", "suspended")] == [0, 1]
    assert metrics["warmcell_stored_bytes",] > 1 << 20

    log, audit = gateway.log.read_text(), (gateway.state_dir / "audit.jsonl").read_text()
    assert [secret for secret in ("secret-", ada.token, bob.token) if secret in log + audit] == []
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in log.splitlines())
    events = [event for event in map(json.loads, audit.splitlines()) if event["kernel"] == kernel[13:]]
    assert [(event["owner"], event["action"], event.get("status")) for event in events] == [
        ("ada", "create", 201),
        ("ada", "execute", 200),
        ("ada", "suspend", 200),
        ("ada", "connect", None),
        ("ada", "execute", None),
        ("ada", "suspend", 200),
        ("bob", "stop", 404),
        ("ada", "read file", 400),
    ]


def test_usage_is_read_without_waking(gateway):
    with gateway.kernel() as kernel:
        before = gateway.http.get(kernel).json()["warmcell"]["usage"]
        work = "import os, time\nheld = os.urandom(20 << 20); open('f', 'wb').write(held); os.sync()\n"
        gateway.execute(
            kernel, work + "start = time.process_time()\nwhile time.process_time() < start + 1: pass"
        )
        awake = gateway.http.get(kernel).json()["warmcell"]["usage"]
        assert [awake[name] - before[name] > 19 << 20 for name in ("memory_bytes", "disk_bytes")] == [
            True,
            True,
        ]
        assert awake["cpu_seconds"] > before["cpu_seconds"] + 0.2
        gateway.http.post(f"{kernel}/suspend")
        asleep = gateway.http.get(kernel).json()["warmcell"]["usage"]
        assert (asleep["memory_bytes"], gateway.state(kernel)) == (0, "suspended")
        assert asleep["cpu_seconds"] >= awake["cpu_seconds"]


@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error_and_no_answer_off_the_schema(template, tmp_path):
    with Gateway(tmp_path, "--max-kernels", 3) as gateway:
        session = gateway.http.post("/api/sessions", json={"path": "a"}).json()
        real = f'[parameters]\n"path.id" = "{session["kernel"]["id"]}"\n"path.session" = "{session["id"]}"\n'
        for config, skipped in ((real, "DELETE|PATCH"), ("", "NONE")):
            (tmp_path / "schemathesis.toml").write_text(config)
            command = [Path(sys.prefix, "bin/schemathesis"), "run", f"{gateway.url}/api/openapi.json"]
            command += [
                "--header",
                f"Authorization: Bearer {gateway.token}",
                "--seed",
                "1",
                "--max-examples",
                "10",
            ]
            command += ["--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"]
            command += [
                "--phases",
                "coverage,fuzzing",
                "--exclude-method-regex",
                skipped,
                "--request-timeout",
                "100",
            ]
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
            assert config == "" or " 200" in gateway.log.read_text()


def test_jupyterlab_services_under_node(gateway):
    """The client library that VS Code uses."""
    modules = {"NODE_PATH": str(Path(sys.prefix, "node/node_modules"))}
    script = Path(__file__).with_name("node") / "services.cjs"
    command = ["node", script, gateway.url, gateway.token]
    result = subprocess.run(command, env=os.environ | modules, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "protocol": "v1.kernel.websocket.jupyter.org",
        "sessions": ["work.ipynb"],
        "first": "42\n",
        "replayed": "before\nwhile away\n",
        "restarted": "False\n",
        "left": [],
    }


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "deploy/warmcell.service").read_text().replace("/opt/warmcell", sys.prefix)
    (tmp_path / "warmcell.service").write_text(unit)
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "warmcell.service"], capture_output=True, text=True
    )
    assert (result.returncode, "warmcell.service" in result.stderr) == (0, False), result.stderr
