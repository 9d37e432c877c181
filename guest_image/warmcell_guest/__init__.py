"""What runs inside a warmcell VM. The host copies the whole package into each image's initrd.

agent/    process 1, as root
gvisor/   what the agent does under gVisor in the place of Linux, as root
python/   the user's Python, unprivileged
common/   what runs in both the agent and the user's Python
shared/   formats and names; the only part that the host imports

`services` and `installer` run in the user's Python too. SDKs and root file systems name them, so they
cannot move.
"""
