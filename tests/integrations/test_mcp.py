"""warmcell mcp, with the official SDK's client."""

import base64
import contextlib
import os
import re
import subprocess

import httpx
import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from helpers import WARMCELL, is_alive, vmms, wait_for

pytestmark = pytest.mark.usefixtures("template")


def over_stdio(*arguments):
    program, *rest = [*WARMCELL, "mcp", *map(str, arguments)]
    return mcp.Client(mcp.StdioServerParameters(command=program, args=rest, env=dict(os.environ)))


@contextlib.contextmanager
def http_server(*arguments):
    with subprocess.Popen(
        [*WARMCELL, "mcp", "--http", "--port", "0", *arguments], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


@contextlib.asynccontextmanager
async def over_http(url, token):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=120) as http,
        mcp.Client(streamable_http_client(url, http_client=http)) as client,
    ):
        yield client


async def use(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text


async def test_every_tool_over_stdio():
    async with over_stdio() as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert names == {
            "run_python",
            "run_shell",
            "write_file",
            "read_file",
            "list_files",
            "reset",
            "new_kernel",
        }
        await use(client, "write_file", path="n.csv", content="n\n1\n2\n")
        drawn = await client.call_tool(
            "run_python", {"code": "import pandas; df = pandas.read_csv('n.csv'); df.plot();"}
        )
        assert ("line chart" in drawn.content[0].text, base64.b64decode(drawn.content[1].data)[:4]) == (
            True,
            b"\x89PNG",
        )
        assert await use(client, "run_shell", True, command="wc -l n.csv; false") == "3 n.csv\n[exit code 1]"
        assert (await use(client, "list_files"), await use(client, "read_file", path="n.csv")) == (
            "n.csv  6 bytes",
            "n\n1\n2\n",
        )
        branch = await use(client, "new_kernel", fork=True)
        await use(client, "reset")
        assert "NameError" in await use(client, "run_python", True, code="df")
        assert await use(client, "run_python", code="len(df)", kernel_id=branch) == "2"
        assert len(await use(client, "run_python", code="print('x' * 10**6)")) <= 8000
        assert "no kernel 'x'" in await use(client, "run_python", True, code="1", kernel_id="x")
        assert "`code`" in await use(client, "run_python", True)
        running = vmms()
    assert len(running) == 2
    wait_for(lambda: not any(map(is_alive, running)))


async def test_host_files_are_read_only_from_the_folders_named(tmp_path):
    for name in ("shared/data.csv", "shared/.env", "shared-not/secret"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "shared/link").symlink_to(tmp_path / "shared-not/secret")
    async with over_stdio(tmp_path / "shared") as client:
        for path in (
            "../shared-not/secret",
            str(tmp_path / "shared-not/secret"),
            "link",
            ".env",
            "..",
            "a\0",
        ):
            await use(client, "upload_file", True, host_path=path)
        await use(client, "upload_file", host_path="data.csv")
        assert (
            await use(client, "run_shell", command="ls -A; cat *")
            == "data.csv\nshared/data.csv\n[exit code 0]"
        )


async def test_http_needs_the_token_and_keeps_state_between_connections():
    with http_server("--token", "sesame") as url:
        assert [
            httpx.post(url, headers=headers).status_code for headers in ({}, {"Authorization": "Bearer no"})
        ] == [401] * 2
        for code, expected in (("x = 1", "[no output]"), ("x", "1")):
            async with over_http(url, "sesame") as client:
                assert await use(client, "run_python", code=code) == expected


async def test_with_a_gateway_each_caller_has_their_own_kernel(gateway):
    ada, bob = gateway.owner("ada"), gateway.owner("bob")
    with http_server("--url", gateway.url) as url:
        assert httpx.post(url, headers={"Authorization": "Bearer no"}).status_code == 401
        async with over_http(url, ada.token) as hers, over_http(url, bob.token) as his:
            await use(hers, "run_python", code="x = 1")
            [kernel] = ada.http.get("/api/kernels").json()
            assert "NameError" in await use(his, "run_python", True, code="x")
            assert "no kernel" in await use(his, "run_python", True, code="x", kernel_id=kernel["id"])
            assert await use(hers, "run_python", code="x", kernel_id=kernel["id"]) == "1"
            ada.http.delete(f"/api/kernels/{kernel['id']}")
            assert "expired" in await use(hers, "run_python", True, code="1")
            assert await use(hers, "run_python", code="1") == "1"
    assert gateway.http.get("/api/kernels").json() == []
