"""Messages and their WebSocket framings, on whatever a client or a guest may send."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmcell._util import text
from warmcell.errors import InvalidInput
from warmcell.protocol import framing
from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane

values = st.recursive(
    st.none() | st.integers(-(2**53), 2**53) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@st.composite
def messages(draw):
    lane = draw(st.sampled_from([Lane.SHELL, Lane.CONTROL, Lane.STDIN]))
    message = Message.new(lane, draw(st.text()), draw(st.dictionaries(st.text(), values)), session="s")
    message.buffers = draw(st.lists(st.binary(max_size=9), max_size=3))
    return message


def encode_legacy(message):
    pieces, binary = framing.legacy_pieces(message)
    frame = b"".join(pieces)
    return frame if binary else frame.decode()


CODECS = [(framing.encode_v1, framing.decode_v1), (encode_legacy, framing.decode_legacy)]


@pytest.mark.parametrize(("encode", "decode"), CODECS)
@given(message=messages())
def test_a_message_survives_its_framing(encode, decode, message):
    assert decode(encode(message)) == message


@pytest.mark.parametrize(("encode", "decode"), CODECS)
@given(message=messages(), at=st.integers(0, 200), junk=st.binary(max_size=4), cut=st.booleans())
def test_a_damaged_frame_is_refused_or_is_still_a_message(encode, decode, message, at, junk, cut):
    message.buffers.append(b"")
    frame = encode(message)
    with contextlib.suppress(InvalidInput):
        survivor = decode(frame[:at] + junk + (b"" if cut else frame[at + len(junk) :]))
        assert all(isinstance(json.loads(part), dict) for part in survivor.signed_parts)


def test_json_that_is_nested_without_end_is_refused():
    header = b'{"msg_id": "1", "msg_type": "x"}'
    with pytest.raises(InvalidInput, match="content is malformed"):
        Message.parse(Lane.IOPUB, [], [header, b"{}", b"{}", b'{"a":' + b"[" * 10**6])


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_a_guests_text_cannot_forge_a_log_line_or_drive_a_terminal(hostile):
    controls = {chr(code) for code in (*range(0x20), *range(0x7F, 0xA0))}
    assert set(text.one_line(hostile)) & controls <= {"\t"}
    assert set(text.without_colour(text.for_terminal(hostile))) & controls <= set("\t\n\r")


def test_a_terminal_still_gets_colours():
    assert text.for_terminal("\x1b[31mred\x1b]52;c;AA\x07") == "\x1b[31mred\\x1b]52;c;AA\\x07"
