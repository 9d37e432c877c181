"""What the subcommands share: settings as flags, errors as one line, tables, and the progress display."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from warmcell._util import text
from warmcell._util.text import flag_for
from warmcell.errors import WarmcellError
from warmcell.settings import FIELDS, Settings

if TYPE_CHECKING:
    from warmcell.storage.artifacts import Progress

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])

VM_SETTINGS = ("home", "backend", "accelerator", "transport", "image", "memory_mib", "cpus", "disk_mib")

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WarmcellError as error:
            raise click.ClickException(str(error)) from error


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """A flag for each of these settings. The command passes them to `settings_from`."""

    def decorate(command: Command) -> Command:
        defaults = Settings()
        for name in reversed(names):
            default = getattr(defaults, name)
            shown = (
                ""
                if default in (None, (), "")
                else f"  [default: {f'{default:g}' if isinstance(default, float) else default}]"
            )
            flag, help = flag_for(name), FIELDS[name].metadata["help"]
            if isinstance(default, bool):
                command = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=help)(command)
            else:
                command = click.option(flag, metavar="VALUE", help=help + shown)(command)
        return command

    return decorate


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_table(heading: Sequence[str], body: Iterable[Sequence[str]]) -> None:
    rows = [[text.one_line(cell) for cell in row] for row in (heading, *body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def settings_from(flags: dict[str, object]) -> Settings:
    return Settings.load(flags, "the command line")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Like asyncio.run, but SIGTERM unwinds as Ctrl-C does."""

    async def main() -> T:
        task = asyncio.ensure_future(work)
        with contextlib.suppress(NotImplementedError):  # on Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)


@contextlib.contextmanager
def progress_display() -> Iterator["Progress"]:
    """Shows the steps of a build on stderr. If nothing needs building, it shows nothing."""
    with contextlib.ExitStack() as stack:
        shown: list[Progress] = []

        def step(description: str) -> None:
            if not shown:
                click.echo(
                    "Building what kernels start from. This is done once, and takes a few minutes.", err=True
                )
                shown.append(stack.enter_context(_spinners() if sys.stderr.isatty() else _lines()))
            shown[0](description)

        yield step


@contextlib.contextmanager
def _lines() -> Iterator["Progress"]:
    start = time.monotonic()
    yield lambda description: click.echo(f"{time.monotonic() - start:5.0f} s  {description}", err=True)
    click.echo(f"{time.monotonic() - start:5.0f} s  Done", err=True)


@contextlib.contextmanager
def _spinners() -> Iterator["Progress"]:
    from rich import console, markup, progress

    columns = (progress.SpinnerColumn(finished_text="✓"), "{task.description}", progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=4) as display:

        def finish() -> None:
            for task in display.task_ids[-1:]:
                display.update(task, completed=1)

        def step(description: str) -> None:
            finish()
            display.add_task(markup.escape(description), total=1)

        yield step
        finish()
