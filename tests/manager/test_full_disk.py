"""The host's disk fills, and is freed again. Nothing that was acknowledged is lost, and all heals."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from gateways import Gateway
from helpers import WARMCELL, wait_for
from warmcell_guest.shared.wire import MIB

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0, reason="only root can mount a disk for a gateway with jails"
)


class SmallDisk:
    """A tmpfs as the state folder, in a mount namespace that outlives each gateway."""

    def __init__(self, folder, holder):
        self._folder, self._pid = folder, holder.pid
        self._filler = Path(f"/proc/{holder.pid}/root{folder}/state/filler")

    def gateway(self):
        return Gateway(self._folder, program=["nsenter", "-m", "-t", self._pid, *WARMCELL])

    def fill(self, leaving=0):
        with self._filler.open("ab", 0) as filler:
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(MIB))
            filler.truncate(filler.tell() - leaving)

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(template, tmp_path):
    (tmp_path / "state").mkdir()
    hold = f"mount -t tmpfs -o size=160m tmpfs {tmp_path}/state && echo && exec cat"
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        yield SmallDisk(tmp_path, holder)


def test_a_copy_that_does_not_fit_is_refused_and_the_kernel_runs_on(disk):
    with disk.gateway() as gateway, gateway.kernel() as kernel:
        gateway.execute(kernel, "import os; noise = os.urandom(12 << 20); x = 1")
        disk.fill(leaving=8 * MIB)
        stored = gateway.metric("warmcell_stored_bytes")
        for action in ("suspend", "fork", "checkpoints"):
            answer = gateway.http.post(f"{kernel}/{action}", json={"name": "a"} if "check" in action else {})
            assert (answer.status_code, "No space left" in answer.json()["message"]) == (500, True)
            assert gateway.state(kernel) == "running"
        assert gateway.execute(kernel, "x, len(noise) >> 20")["text"] == "(1, 12)"
        assert gateway.metric("warmcell_stored_bytes") < stored + MIB


def test_a_vm_waits_for_room_says_so_and_loses_nothing(disk, template):
    if template.backend.name != "qemu":
        pytest.skip("only QEMU can be paused at a write that fails")
    write = "import os; data = os.urandom(4 << 20)\nwith open('{}', 'wb') as file: file.write(data); {}"
    with disk.gateway() as gateway, gateway.kernel() as kernel, gateway.channels(kernel) as channels:
        for name, then in (("after", "pass"), ("during", "os.fsync(file)")):
            disk.fill()
            request = channels.execute(write.format(name, then))
            wait_for(lambda: gateway.http.get(kernel).json()["warmcell"]["waiting_for"])
            assert gateway.http.post(f"{kernel}/restart").status_code == 503
            disk.free()
            told = channels.printed(request)
            wait_for(lambda: not gateway.http.get(kernel).json()["warmcell"]["waiting_for"])
        assert "waiting for the host's disk (No space left on device)" in told
        assert gateway.http.post(f"{kernel}/restart").status_code == 200
        sizes = "import os; open('new', 'w').close(); [os.path.getsize(name) for name in ('after', 'during')]"
        assert gateway.execute(kernel, sizes)["text"] == str([4 * MIB] * 2)


def test_a_resume_that_does_not_fit_is_refused_until_there_is_room(disk, template):
    if template.backend.name != "gvisor":
        pytest.skip("only gVisor needs room for a resume")
    with disk.gateway() as gateway, gateway.kernel() as kernel:
        gateway.execute(kernel, "import os; x = 1; open('f', 'wb').write(os.urandom(30 << 20))")
        assert gateway.http.post(f"{kernel}/suspend").status_code == 200
        disk.fill(leaving=10 * MIB)
        refusal = gateway.http.post(f"{kernel}/resume")
        assert (refusal.status_code, gateway.state(kernel)) == (500, "suspended"), refusal.text
        assert "free some space" in refusal.text
        disk.free()
        assert gateway.execute(kernel, "x, os.path.getsize('f') >> 20")["text"] == "(1, 30)"


def test_a_stop_on_a_full_disk_fails_and_the_next_gateway_starts_so_that_kernels_can_be_deleted(disk):
    with disk.gateway() as first:
        asleep, running = first.create(), first.create()
        first.execute(asleep, "x = 1")
        first.http.post(f"{asleep}/suspend")
        disk.fill()
        first.exit_code = 1
    assert "1 of 2 kernels could not be suspended" in first.log.read_text()
    disk.fill()  # what the database gave back as it closed
    with disk.gateway() as second:
        assert second.http.get(running).json()["warmcell"]["memory_lost"]
        assert second.http.get(asleep, headers={"Authorization": "token wrong"}).status_code == 401
        assert second.http.delete(running).status_code == 204
        disk.free()
        assert second.execute(asleep, "x")["text"] == "1"
