"""warmcell run"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from warmcell.cli.common import VM_SETTINGS, progress_display, run_async, setting_flags, settings_from
from warmcell.cli.outputs import Outputs
from warmcell.errors import InvalidInput
from warmcell.execution import Execution
from warmcell.protocol.message import decode
from warmcell.sdk import AsyncSandbox
from warmcell.settings import seconds

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_EXIT_CODES = {"ok": 0, "error": 1, "died": 1, "timeout": 124}


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str]


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


@click.command()
@click.argument("program", metavar="[FILE.py | FILE.ipynb]", type=_FILE, required=False)
@click.option("-c", "code", metavar="CODE", help="Run this code instead of a file.")
@click.option("--file", "uploads", type=_FILE, multiple=True, help="Copy a file into /workspace first.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where charts, and files that the code writes, are saved.  [default: warmcell-out]",
)
@click.option("--timeout", type=seconds, metavar="S", help="Interrupt a cell after this many seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print the execution as JSON, and nothing else.")
@setting_flags("url", "token", *VM_SETTINGS)
def run(
    program: Path | None,
    code: str | None,
    uploads: tuple[Path, ...],
    out: Path | None,
    timeout: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a script, a notebook or some code in a new VM. A notebook stops at its first error."""
    if (program is None) == (code is None):
        raise click.UsageError("give either a file to run, or -c CODE")
    if len({path.name for path in uploads}) < len(uploads):
        raise click.UsageError("two --file options have the same name, and both would go in /workspace")
    cells = read_cells(program) if program else [(code or "").encode(errors="replace").decode()]
    settings = settings_from(flags)
    if not settings.url:
        from warmcell.image.prepare import prepare

        with progress_display() as progress:
            run_async(prepare(settings, progress))
    execution = run_async(_run(AsyncSandbox(**flags), cells, uploads, out, timeout or None, as_json))
    if as_json:
        click.echo(msgspec.json.encode(execution))
    sys.exit(_EXIT_CODES[execution.status])


def read_cells(path: Path) -> list[str]:
    try:
        source = importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{path} is not text in UTF-8 ({error}); save it as that") from None
    if path.suffix.lower() != ".ipynb":
        return [source]
    notebook = decode(source.encode(), _Notebook, f"the notebook {path}")
    return ["".join(cell.source) for cell in notebook.cells if cell.cell_type == "code"]


async def _run(
    box: AsyncSandbox,
    cells: list[str],
    uploads: tuple[Path, ...],
    out: Path | None,
    timeout: float | None,
    quiet: bool,
) -> Execution:
    total = Execution()
    async with box:
        outputs = Outputs(out, (await box.info()).warmcell.size["disk_mib"] << 20, quiet=quiet)
        for path in uploads:
            await box.files.upload(path)
        for cell in cells:
            total.extend(
                await box.run(
                    cell,
                    timeout,
                    on_stdout=outputs.on_stdout,
                    on_stderr=outputs.on_stderr,
                    on_result=outputs.on_result,
                )
            )
            if total.error:
                outputs.on_error(total.error)
                break
        for name in total.files:
            with outputs.create(name) as write:
                await box.files.stream(name, write)
    return total
