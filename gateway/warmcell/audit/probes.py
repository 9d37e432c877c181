"""Cells that look around from inside a guest. The last line of each is what it found."""

IDENTITY = """
import multiprocessing, os, pathlib, random, socket, ssl, sys, tempfile
found = {
    "urandom": os.urandom(16).hex(),
    "random": random.random(),
    "tempfile": tempfile.mktemp(),
    "OpenSSL": ssl.RAND_bytes(16).hex(),
    "authkey": bytes(multiprocessing.current_process().authkey).hex(),
    "session": get_ipython().kernel.session.session,
    "hostname": socket.gethostname(),
    "machine-id": pathlib.Path("/etc/machine-id").read_text(),
    "boot_id": pathlib.Path("/proc/sys/kernel/random/boot_id").read_text(),
}
if "numpy.random" in sys.modules:
    found["numpy.random"] = sys.modules["numpy.random"].rand()
found
"""
