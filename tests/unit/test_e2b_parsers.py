"""What E2B's clients and a guest's helpers send, however it is cut into pieces."""

import asyncio
import collections
import gzip
import tracemalloc

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmcell.errors import GuestError, InvalidInput, LimitExceeded, TooLarge, WarmcellError
from warmcell.server.e2b import helpers, paths, rpc, uploads
from warmcell.server.e2b.lease import LEASE, Lease
from warmcell.server.inflight import Transit

SIZES = st.integers(1, 200)
NAMES = st.text("ab/é; =.", min_size=1, max_size=12)


async def pieces(data, size):
    for at in range(0, len(data), size):
        yield data[at : at + size]


def collected(items):
    async def collect():
        return [item async for item in items]

    return asyncio.run(collect())


def form(files):
    request = httpx.Request("POST", "/", files=[("file", file) for file in files], data={"note": "no file"})
    return request.read(), request.headers["Content-Type"]


def files_in(body, content_type, size):
    found = uploads.files_in_form(pieces(body, size), content_type)
    return collected((name, b"".join([piece async for piece in data])) async for name, data in found)


@given(st.lists(st.dictionaries(st.text(), st.integers(0, 9))), SIZES)
def test_envelopes(messages, size):
    assert collected(rpc.messages(pieces(b"".join(map(rpc.envelope, messages)), size), dict)) == messages


def test_an_envelope_that_is_too_long_is_refused_from_its_header():
    with pytest.raises(TooLarge):
        collected(rpc.messages(pieces(b"\0\xff\xff\xff\xff", 5), dict))
    with pytest.raises(InvalidInput, match="middle of a message"):
        collected(rpc.messages(pieces(rpc.envelope({})[:-1], 5), dict))


@given(st.lists(st.tuples(NAMES, st.binary() | st.just(b"\r\n--\r\n")), min_size=1, max_size=4), SIZES)
def test_forms(files, size):
    assert files_in(*form(files), size) == files


@given(st.data(), SIZES)
def test_a_form_that_is_cut_short_is_refused(data, size):
    body, content_type = form([("a", b"123"), ("b", b"456")])
    with pytest.raises(InvalidInput):
        files_in(body[: data.draw(st.integers(0, len(body) - 4))], content_type, size)


def test_a_form_has_limits(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_FILES", 2)
    with pytest.raises(TooLarge):
        files_in(*form([("a", b"")] * 3), 100)
    with pytest.raises(WarmcellError):
        files_in(*form([("a" * 20_000, b"")]), 1000)


@given(st.lists(st.binary() | st.just(bytes(2**20 + 1)), min_size=1, max_size=3), SIZES)
def test_gzip(members, size):
    packed = b"".join(map(gzip.compress, members))
    assert b"".join(collected(uploads.gunzipped(pieces(packed, size)))) == b"".join(members)
    with pytest.raises(InvalidInput, match="cut short"):
        collected(uploads.gunzipped(pieces(packed[:-1], size)))


def test_gzip_is_never_unpacked_whole():
    packed = gzip.compress(bytes(64 << 20))
    tracemalloc.start()
    try:
        assert (
            sum(collected(len(piece) async for piece in uploads.gunzipped(pieces(packed, 1 << 20))))
            == 64 << 20
        )
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@given(st.binary(min_size=1), SIZES)
def test_noise_is_refused(noise, size):
    for read in (
        lambda: collected(rpc.messages(pieces(noise, size), dict)),
        lambda: collected(uploads.gunzipped(pieces(noise, size))),
        lambda: files_in(b"--x\r\n" + noise, "multipart/form-data; boundary=x", size),
        lambda: files_in(noise, "multipart/form-data", size),
    ):
        with pytest.raises(WarmcellError):
            read()


@given(st.lists(st.text("ab ", max_size=8)), st.integers(1, 40))
def test_a_call_hears_its_own_lines(lines, size):
    totals, data = collections.Counter(), "".join(f"{line}\n" for line in lines).encode()
    picker = helpers.Lines(b"ab ", Transit(totals, "ada"))
    heard = [line for piece in collected(pieces(data, size)) for line in picker.feed(piece)]
    assert heard == [line[3:].encode() for line in lines if line.startswith("ab ")]
    assert totals["ada"] == 0


def test_a_line_with_no_end_is_bounded(monkeypatch):
    totals = collections.Counter()
    picker = helpers.Lines(b"ab ", Transit(totals, "ada"))
    assert list(picker.feed(b"another's " + bytes(helpers.MAX_LINE))) == []
    assert totals["ada"] == 0
    with pytest.raises(GuestError):
        list(picker.feed(b"\nab " + bytes(helpers.MAX_LINE)))
    picker.close()
    monkeypatch.setattr("warmcell.server.inflight.MAX_IN_TRANSIT", 10)
    with pytest.raises(LimitExceeded):
        list(picker.feed(b"\nab " + bytes(10)))


@pytest.mark.parametrize(
    ("given", "shown", "asked"),
    [
        ("", "/home/user", "/home/user"),
        ("~", "/home/user", "/home/user"),
        ("~/a/../b/", "/home/user/b", "/home/user/b"),
        ("~a", "/home/user/~a", "/home/user/~a"),
        ("../../../tmp", "/tmp", "/tmp"),
        ("//tmp//a", "/tmp/a", "/tmp/a"),
        ("/workspace/a", "/workspace/a", "/home/user/a"),
        ("/workspaces", "/workspaces", "/workspaces"),
    ],
)
def test_paths(given, shown, asked):
    assert (paths.absolute(given), paths.in_guest(given)) == (shown, asked)


def test_the_longest_lease_fits_in_a_label():
    lease = Lease(
        key="setting-01234567", ends=1999999999.999, timeout=10**9, retention=10**10, parent="01234567"
    )
    assert len(lease.label()[LEASE]) <= 256
