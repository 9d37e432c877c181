"""The Link's codec: two honest endpoints lose nothing, and a dishonest one is refused."""

import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import CHUNK, WINDOW, Endpoint, Kind, Lane, Phase, ProtocolError, frame

lanes = st.sampled_from(Lane)
sizes = st.sampled_from([0, 1, CHUNK - 9, CHUNK - 8, CHUNK - 7, 3 * CHUNK, 20 * CHUNK])
sides = st.sampled_from([0, 1])


class Pair:
    """A host, a guest, and the bytes on their way from each."""

    def __init__(self):
        self.ends = self.host, self.guest = Endpoint(host=True), Endpoint(host=False)
        self.in_flight = [b"", b""]
        self.host.dial()
        self.settle()

    def carry(self, side, count=None):
        data = self.in_flight[side] + self.ends[side].data_to_send()
        self.ends[1 - side].receive_data(data[:count])
        self.in_flight[side] = data[len(data[:count]) :]
        return bool(data)

    def settle(self):
        while self.carry(0) | self.carry(1):
            pass


steps = st.one_of(
    st.tuples(st.just("send"), sides, lanes, sizes),
    st.tuples(st.just("carry"), sides, st.none(), st.sampled_from([1, 5, 7, CHUNK, 4 * CHUNK])),
    st.tuples(st.just("pop"), sides, lanes, st.none()),
    st.tuples(st.just("snapshot"), st.none(), st.none(), st.none()),
)


@given(st.lists(steps, max_size=60))
def test_every_message_arrives_once_and_in_order_across_pauses(script):
    pair = Pair()
    sent, received = ({(side, lane): [] for side in (0, 1) for lane in Lane} for _ in range(2))

    def pop(side, lane):
        while pair.ends[side].has_message(lane):
            received[1 - side, lane].append(pair.ends[side].pop(lane))

    for number, (action, side, lane, size) in enumerate(script):
        if action == "send":
            sent[side, lane].append([bytes([number]) * size])
            pair.ends[side].send(lane, sent[side, lane][-1])
        elif action == "carry":
            pair.carry(side, size)
        elif action == "pop":
            pop(side, lane)
        else:
            pair.host.pause()
            while pair.host.phase is not Phase.PAUSED:
                pair.carry(0), pair.carry(1)
            assert pair.in_flight == [b"", b""]
            pair.host.dial()
            while pair.host.phase is not Phase.OPEN:
                pair.carry(0), pair.carry(1)
    for _ in script:
        pair.settle()
        for side, lane in sent:
            pop(side, lane)
    assert received == sent


@given(st.lists(st.binary(max_size=20), max_size=8))
def test_parts_survive_packing(parts):
    assert wire.unpack(wire.pack(parts)) == parts


def test_a_lane_that_is_not_read_holds_one_window_and_no_other_lane():
    pair = Pair()
    for _ in range(3 * WINDOW):
        pair.guest.send(Lane.IOPUB, [b"x"])
    pair.guest.send(Lane.CONTROL, [b"urgent"])
    pair.settle()
    assert not pair.guest.has_room(Lane.IOPUB)
    assert pair.host.pop(Lane.CONTROL) == [b"urgent"]
    held = 0
    while pair.host.has_message(Lane.IOPUB):
        held += len(pair.host.pop(Lane.IOPUB))
    assert held == WINDOW


def test_the_first_frame_of_version_1_never_changes():
    host = Endpoint(host=True)
    host.dial()
    assert host.data_to_send().startswith(b"\x01\x00\x00\x00\x00\x0cwarmcell\x00\x00\x00\x01")


def test_a_guest_of_a_later_version_is_named():
    host = Endpoint(host=True)
    host.dial()
    with pytest.raises(ProtocolError, match="version 99"):
        host.receive_data(frame(Kind.HELLO, payload=wire.MAGIC + struct.pack("!I", 99)))


frames = st.one_of(
    st.builds(frame, st.sampled_from(Kind), lanes, st.binary(max_size=16)),
    st.builds(frame, st.just(Kind.LAST), lanes, st.lists(st.binary(max_size=4), max_size=3).map(wire.pack)),
    st.builds(frame, st.just(Kind.MORE), lanes, st.just(bytes(CHUNK))),
    st.builds(wire.HEADER.pack, st.integers(0, 7), st.integers(0, 7), st.integers(0, 2**32 - 1)),
    st.binary(max_size=8),
)


@settings(max_examples=1000)
@given(st.lists(frames, max_size=10), st.booleans())
def test_fuzzed_frames_raise_nothing_but_protocol_errors(stream, pausing):
    host = Pair().host
    if pausing:
        host.pause()
    with contextlib.suppress(ProtocolError):
        for data in stream:
            host.receive_data(data)
            assert len(host._buffer) < wire.HEADER.size + CHUNK
