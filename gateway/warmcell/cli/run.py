"""warmcell run"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from warmcell.cli.common import VM_SETTINGS, progress_display, run_async, setting_flags, settings_from
from warmcell.cli.outputs import Outputs
from warmcell.cli.programs import Code, Program, Script
from warmcell.execution import Execution
from warmcell.sdk import AsyncSandbox
from warmcell.settings import seconds

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("path", metavar="[FILE.py | FILE.ipynb]", type=_FILE, required=False)
@click.argument("arguments", metavar="[-- ARGUMENT...]", nargs=-1)
@click.option("-c", "code", metavar="CODE", help="Run this code instead of a file.")
@click.option("--file", "uploads", type=_FILE, multiple=True, help="Copy a file into /workspace first.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where charts, and files that the code writes, are saved.  [default: warmcell-out]",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the notebook here, with its new outputs, even if a cell fails.",
)
@click.option("--timeout", type=seconds, metavar="S", help="Interrupt a cell after this many seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print the execution as JSON, and nothing else.")
@setting_flags("url", "token", "allow", "services", "datasets", "start_from", *VM_SETTINGS)
def run(
    path: Path | None,
    arguments: tuple[str, ...],
    code: str | None,
    uploads: tuple[Path, ...],
    out: Path | None,
    save: Path | None,
    timeout: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a script, a notebook or some code in a new VM.

    A script runs as under `python`, with the arguments after `--`. A notebook stops at its first error.
    """
    if (path is None) == (code is None):
        raise click.UsageError("give either a file to run, or -c CODE")
    if len({upload.name for upload in uploads}) < len(uploads):
        raise click.UsageError("two --file options have the same name, and both would go in /workspace")
    program = _program(path, code, arguments, uploads, save)
    settings = settings_from(flags)
    if not settings.url:
        from warmcell.image.prepare import prepare

        flags["pool"] = 0  # there will be no second kernel
        with progress_display() as progress:
            if not settings.start_from:
                run_async(prepare(settings, progress))
    execution = run_async(_run(AsyncSandbox(**flags), program, uploads, out, timeout or None, as_json))
    if as_json:
        click.echo(msgspec.json.encode(execution))
    sys.exit(program.exit_code(execution))


def _program(
    path: Path | None, code: str | None, arguments: Sequence[str], uploads: Sequence[Path], save: Path | None
) -> Program:
    if path and path.suffix.lower() == ".ipynb":
        from warmcell.cli.notebooks import Notebook

        if arguments:
            raise click.UsageError("a notebook takes no arguments; only a script does")
        if save and not save.parent.is_dir():
            raise click.UsageError(
                f"--save names a file in {save.parent}, which is not a folder; make it first"
            )
        return Notebook(path, save)
    if save:
        raise click.UsageError("--save is for a notebook; a script's charts and files go to --out")
    if not path:
        return Code(code or "")
    if any(upload.name == path.name and not upload.samefile(path) for upload in uploads):
        raise click.UsageError(
            f"a --file is named {path.name}, as the script is, and both would go in /workspace"
        )
    return Script(path, arguments)


async def _run(
    box: AsyncSandbox,
    program: Program,
    uploads: Sequence[Path],
    out: Path | None,
    timeout: float | None,
    quiet: bool,
) -> Execution:
    async with box:
        outputs = Outputs(out, (await box.info()).warmcell.size["disk_mib"] << 20, quiet=quiet)
        for path in uploads:
            await box.files.upload(path)
        execution = await program.run(box, outputs, timeout)
        for name in execution.files:
            with outputs.create(name) as write:
                await box.files.stream(name, write)
    return execution
