"""The Link's codec: two honest endpoints lose nothing, and a dishonest one is refused."""

import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from links import Pair

from warmcell_guest.shared import wire
from warmcell_guest.shared.wire import (
    CHUNK,
    WINDOW,
    Capability,
    Endpoint,
    Kind,
    Lane,
    Phase,
    ProtocolError,
    frame,
)

lanes = st.sampled_from(Lane)
sizes = st.sampled_from([0, 1, CHUNK - 9, CHUNK - 8, CHUNK - 7, 3 * CHUNK, 20 * CHUNK])
sides = st.sampled_from([0, 1])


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
            pair.pause()
            pair.dial()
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


def kinds_in(data):
    kinds = set()
    while data:
        kind, _, length = wire.HEADER.unpack_from(data)
        kinds.add(kind)
        data = data[wire.HEADER.size + length :]
    return kinds


def test_an_agent_of_version_1_is_sent_no_frame_that_it_would_die_of():
    host = Endpoint(host=True)
    host.dial()
    sent = host.data_to_send()
    assert sent.startswith(b"\x01\x00\x00\x00\x00\x0cwarmcell")
    host.receive_data(b"\x01\x00\x00\x00\x00\x0cwarmcell\x00\x00\x00\x01")
    assert (host.phase, host.capabilities, host.streams.can_open) == (Phase.OPEN, set(), False)
    host.pause()
    assert kinds_in(sent + host.data_to_send()) == {Kind.HELLO, Kind.CREDIT, Kind.PAUSE}


def test_each_side_has_the_capabilities_that_both_have():
    pair = Pair(guest_offers=[Capability.STREAMS, "from-the-future"])
    assert pair.host.capabilities == pair.guest.capabilities == {Capability.STREAMS}


def test_a_guest_of_a_later_version_is_named():
    host = Endpoint(host=True)
    host.dial()
    with pytest.raises(ProtocolError, match="version 99"):
        host.receive_data(frame(Kind.HELLO, payload=wire.MAGIC + struct.pack("!I", 99)))


frames = st.one_of(
    st.builds(frame, st.sampled_from(Kind), lanes, st.binary(max_size=16)),
    st.builds(frame, st.just(Kind.LAST), lanes, st.lists(st.binary(max_size=4), max_size=3).map(wire.pack)),
    st.builds(frame, st.just(Kind.MORE), lanes, st.just(bytes(CHUNK))),
    st.builds(wire.HEADER.pack, st.integers(0, 9), st.integers(0, 7), st.integers(0, 2**32 - 1)),
    st.binary(max_size=8),
    st.builds(
        lambda op, number, body: frame(Kind.STREAM, payload=bytes([op, 0, 0, 0, number]) + body),
        st.integers(0, 6),
        st.integers(0, 4),
        st.binary(max_size=5) | st.just(bytes(CHUNK)),
    ),
)


@settings(max_examples=1000)
@given(st.lists(frames, max_size=10), st.booleans())
def test_fuzzed_frames_raise_nothing_but_protocol_errors(stream, pausing):
    host = Pair().host
    host.streams.open(b"")
    if pausing:
        host.pause()
    with contextlib.suppress(ProtocolError):
        for data in stream:
            host.receive_data(data)
            assert len(host._buffer) < wire.HEADER.size + CHUNK
