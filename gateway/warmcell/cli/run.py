"""warmcell run"""

import importlib.util
import sys
from pathlib import Path

import click
import msgspec

from warmcell.cli.common import VM_SETTINGS, progress_display, run_async, setting_flags, settings_from
from warmcell.cli.outputs import Outputs, note
from warmcell.errors import GuestError, InvalidInput, LimitExceeded
from warmcell.image.prepare import prepare
from warmcell.kernel import files
from warmcell.kernel.execute import execute
from warmcell.kernel.execution import Execution
from warmcell.kernel.kernel import Kernel
from warmcell.message import decode
from warmcell.settings import Settings, seconds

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
    default="warmcell-out",
    show_default=True,
    help="Where charts, and files that the code writes, are saved.",
)
@click.option("--timeout", type=seconds, metavar="S", help="Interrupt a cell after this many seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print the execution as JSON, and nothing else.")
@setting_flags(*VM_SETTINGS)
def run(
    program: Path | None,
    code: str | None,
    uploads: tuple[Path, ...],
    out: Path,
    timeout: float | None,
    as_json: bool,
    **flags: object,
) -> None:
    """Run a script, a notebook or some code in a new VM. A notebook stops at its first error."""
    if (program is None) == (code is None):
        raise click.UsageError("give either a file to run, or -c CODE")
    if len({path.name for path in uploads}) < len(uploads):
        raise click.UsageError("two --file options have the same name, and both would go in /workspace")
    cells = read_cells(program) if program else [(code or "").encode(errors="replace").decode()]
    outputs = Outputs(out, quiet=as_json)
    execution = run_async(_run(settings_from(flags), cells, uploads, outputs, timeout or None))
    if as_json:
        click.echo(msgspec.json.encode(execution))
    elif execution.error:
        outputs.on_error(execution.error)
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
    settings: Settings, cells: list[str], uploads: tuple[Path, ...], outputs: Outputs, timeout: float | None
) -> Execution:
    with progress_display() as progress:
        template = await prepare(settings, progress)
    total = Execution()
    async with Kernel(template) as kernel:
        for path in uploads:
            with path.open("rb") as source:
                try:
                    await files.write(kernel, path.name, source)
                except GuestError as error:
                    raise InvalidInput(
                        f"cannot copy {path} into the VM: {error}; is `disk_mib` enough?"
                    ) from error
        for cell in cells:
            total.extend(await execute(kernel, cell, timeout=timeout, listener=outputs.on_event))
            if total.status != "ok":
                break
        if total.status == "died" and total.files:
            await kernel.restart()  # what earlier cells wrote is still on its disk
        await _download(kernel, total.files, outputs)
    return total


async def _download(kernel: Kernel, names: list[str], outputs: Outputs) -> None:
    room = kernel.template.size.disk_mib << 20  # sparse files could otherwise add up to any size
    for name in names:
        try:
            with outputs.create(name) as file:
                async for data in files.read(kernel, name):
                    if (room := room - len(data)) < 0:
                        raise LimitExceeded("the files add up to more than `disk_mib`")
                    file.write(data)
        except (GuestError, InvalidInput, LimitExceeded) as error:
            note(f"Not saved: {name}: {error}")
