"""Call `warmcell mcp` as an MCP host would. Needs warmcell[mcp]."""

import asyncio
import os
import sys

import mcp


async def main() -> None:
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "warmcell", "mcp"], env=dict(os.environ)
    )
    async with mcp.Client(server) as client:
        await client.call_tool("run_python", {"code": "x = 6"})
        print((await client.call_tool("run_python", {"code": "x * 7"})).content[0].text)


asyncio.run(main())
