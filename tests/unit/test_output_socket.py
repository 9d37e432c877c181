import contextlib
import threading

from hypothesis import given
from hypothesis import strategies as st

from warmcell_guest.common import output_socket

MESSAGES = st.lists(
    st.sampled_from([b"", b"a", b"b" * 32_760, b"c" * 32_768, b"d" * 70_000]), min_size=1, max_size=3
)


@contextlib.contextmanager
def ends():
    ours, theirs = output_socket.pair()
    with ours, theirs:
        outlet = output_socket.Writer(theirs.dup().detach())
        with outlet._socket:
            yield output_socket.Reader(ours), outlet, theirs


@given(st.lists(st.tuples(MESSAGES, st.sampled_from(["", "cut short", "nonsense"])), max_size=5))
def test_messages_come_whole_and_in_order_whatever_was_spoilt_between_them(plan):
    with ends() as (inlet, outlet, raw):

        def send():
            for parts, before in plan:
                if before:
                    raw.send({"cut short": b"\1start", "nonsense": b"\3\xff\xff"}[before])
                if not outlet.offer(message := output_socket.pack(map(memoryview, parts))):
                    outlet.send(message)

        (sender := threading.Thread(target=send)).start()
        received = []
        while len(received) < len(plan):
            received += filter(None, [inlet.receive()])
        sender.join()
        assert (received, inlet.receive()) == ([parts for parts, _ in plan], None)


def test_an_offer_never_waits():
    with ends() as (inlet, outlet, _):
        taken = 0
        while outlet.offer(output_socket.pack([b"%d" % taken])):
            taken += 1
        assert list(iter(inlet.receive, None)) == [[b"%d" % number] for number in range(taken)]
        assert outlet.offer(output_socket.pack([b"again"]))
