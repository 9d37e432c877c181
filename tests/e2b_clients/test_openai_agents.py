import asyncio
import io
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

MANIFEST = Manifest(entries={"notes/numbers.txt": File(content=b"1\n2\n39\n")})


@pytest.mark.parametrize("kind", ["e2b", "e2b_code_interpreter"])
def test_a_sandbox_agent_works_on_its_files(kind):
    add_up = "python3 -c 'import sys; print(\"sum\", sum(map(int, sys.stdin)))' < notes/numbers.txt; hostname"
    model = ScriptedModel(
        [
            [function_call("exec_command", {"cmd": add_up, "yield_time_ms": 30_000}, call_id="1")],
            [assistant_message("Done.")],
        ]
    )
    agent = SandboxAgent(name="adder", model=model, default_manifest=MANIFEST, capabilities=[Shell()])
    sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions(kind))
    result = Runner.run_sync(
        agent, "Add them up.", run_config=RunConfig(sandbox=sandbox, tracing_disabled=True)
    )
    (output,) = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert "sum 42\nwarmcell-" in output
    assert result.final_output == "Done."


@pytest.mark.parametrize(
    "options",
    [{"pause_on_exit": True}, {"workspace_persistence": "tar"}, {"workspace_persistence": "snapshot"}],
)
def test_a_session_is_left_and_resumed(options, tmp_path):
    async def use():
        client = E2BSandboxClient()
        first = await client.create(
            manifest=MANIFEST,
            snapshot=LocalSnapshotSpec(base_path=tmp_path),
            options=E2BSandboxClientOptions("e2b", **options),
        )
        async with first:
            await first.write(Path("notes/mine.txt"), io.BytesIO(b"kept"))
        async with await client.resume(first.state) as second:
            return (await second.exec("cat notes/mine.txt notes/numbers.txt")).stdout

    assert asyncio.run(use()) == b"kept1\n2\n39\n"
