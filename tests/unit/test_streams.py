"""The Link's streams: each has its own flow control, half-close and reset, and a stated fate at a pause."""

import collections
import contextlib
import errno
import random

from hypothesis import given
from hypothesis import strategies as st
from links import Pair

from warmcell_guest.shared import streams
from warmcell_guest.shared.streams import MAX_DATA, MAX_FROM_GUEST, PAUSED, WINDOW, Op, Reset
from warmcell_guest.shared.wire import Kind, Lane, ProtocolError, frame


def connect(pair, side=0):
    """Both ends of a new stream, the host's first."""
    near = pair.ends[side].streams.open(b"request")
    pair.settle()
    far = pair.ends[1 - side].streams.incoming.popleft()
    assert far.request == b"request"
    return (far, near) if side else (near, far)


steps = st.tuples(
    st.sampled_from(["write", "write", "read", "carry", "carry", "end"]),
    st.integers(0, 2),
    st.integers(0, 1),
    st.sampled_from([1, 7, MAX_DATA, MAX_DATA + 1, WINDOW, 2 * WINDOW]),
)


@given(st.lists(steps, max_size=60), st.booleans())
def test_what_was_written_arrives_once_and_in_order_even_through_a_pause(script, pauses):
    pair = Pair()
    ends = [connect(pair, number % 2) for number in range(3)]
    written, read, ended = collections.defaultdict(bytes), collections.defaultdict(bytes), set()
    for step, (action, number, side, size) in enumerate(script):
        end = ends[number][side]
        if action == "write":
            data = random.Random(step).randbytes(size)
            written[number, side] += data[: end.write(data)]
        elif action == "read":
            read[number, 1 - side] += end.read(size)
        elif action == "carry":
            pair.carry(side, size)
        else:
            end.write_eof()
            ended.add((number, side))
        assert all(end.readable <= WINDOW for both in ends for end in both)
    pair.pause() if pauses else pair.settle()
    for number, both in enumerate(ends):
        for side, end in enumerate(both):
            assert read[number, 1 - side] + end.read() == written[number, 1 - side]
            assert end.at_eof == ((number, 1 - side) in ended)
            assert end.reset == (PAUSED if pauses else None)


def test_a_stream_that_is_not_read_holds_up_nothing_else():
    pair = Pair()
    (stuck, flood), (heard, other) = connect(pair), connect(pair)
    while flood.write(bytes(WINDOW)):
        pair.settle()
    other.write(b"hello")
    pair.guest.send(Lane.IOPUB, [b"output"])
    pair.settle()
    assert (stuck.readable, heard.read(), pair.host.pop(Lane.IOPUB)) == (WINDOW, b"hello", [b"output"])
    stuck.read()
    pair.settle()
    assert flood.room == WINDOW


def test_a_side_that_has_ended_still_reads():
    pair = Pair()
    host, guest = connect(pair)
    host.write_eof()
    pair.settle()
    guest.write(b"answer")
    pair.settle()
    assert (guest.at_eof, host.write(b"more"), host.read()) == (True, 0, b"answer")


def test_a_reset_comes_after_the_data_and_frees_the_number():
    pair = Pair()
    for _ in range(3 * MAX_FROM_GUEST):
        host, guest = connect(pair, side=1)
        guest.write(b"last words")
        guest.close(Reset(errno.ENOENT, "gone"))
        pair.settle()
        assert (host.read(), host.reset, host.room) == (b"last words", (errno.ENOENT, "gone"), 0)
        host.close()
        pair.settle()


def test_a_guest_that_keeps_every_stream_open_can_open_no_more_and_the_host_still_can():
    pair = Pair()
    for _ in range(MAX_FROM_GUEST):
        connect(pair, side=1)
    assert (pair.guest.streams.can_open, pair.host.streams.can_open) == (False, True)


def test_a_fuzzing_guest_gets_no_more_than_its_windows_and_breaks_only_its_link():
    """Mostly sound frames, so that a run goes deep before the one that ends it."""
    for seed in range(300):
        choose, host = random.Random(seed), Pair().host
        held = [host.streams.open(b"")]
        with contextlib.suppress(ProtocolError):
            for step in range(1, 200):
                op, number = choose.choices(list(Op), [4, 20, 0.3, 0.5, 0.5])[0], choose.choice(held).number
                body = {Op.DATA: bytes(choose.randint(1, MAX_DATA)), Op.CLOSE: choose.randbytes(9)}.get(
                    op, b""
                )
                data = bytearray(streams.payload(op, 2 * step if op is Op.OPEN else number, body))
                if choose.random() < 0.02:
                    data[choose.randrange(min(len(data), 8))] = choose.randrange(256)
                host.receive_data(frame(Kind.STREAM, payload=bytes(data)))
                held += [host.streams.incoming.pop() for _ in list(host.streams.incoming)]
                end = choose.choice(held)
                choose.choices([end.read, end.write_eof, end.close, host.data_to_send], [9, 1, 1, 9])[0]()
                assert all(end.readable <= WINDOW for end in held)
                assert len(host.streams._streams) <= MAX_FROM_GUEST + 1
