"""Kills a gateway at random under mixed traffic, and checks that it keeps all that it acknowledged.

rounds.py       when the gateway is killed, and what is checked when it is back
traffic.py      which requests are sent, and when
operations.py   each request, which also checks the kernel that it uses
model.py        the states that each kernel may be in
gateway.py      the process, and what it leaves behind
journal.py      the counts and the violations
"""

from soak.rounds import measure

__all__ = ["measure"]
