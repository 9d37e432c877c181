"""Vanna 2's Python tool, in a VM for each user. Needs warmcell[vanna]."""

import asyncio

from vanna.core.tool import ToolContext
from vanna.core.user import User
from vanna.integrations.local.agent_memory import DemoAgentMemory
from vanna.tools.python import RunPythonFileArgs, RunPythonFileTool

from warmcell.integrations.vanna import SandboxFileSystem


async def main() -> None:
    files = SandboxFileSystem()
    tool = RunPythonFileTool(files)  # register it with your agent; here we call it as the agent would
    context = ToolContext(
        user=User(id="1"), conversation_id="1", request_id="1", agent_memory=DemoAgentMemory()
    )
    await files.write_file("where.py", "import os; print(os.getcwd())", context)
    print((await tool.execute(context, RunPythonFileArgs(filename="where.py"))).result_for_llm)
    await files.close()


asyncio.run(main())
