"""warmcell doctor"""

import sys

import click
import msgspec

from warmcell.cli.common import VM_SETTINGS, run_async, setting_flags, settings_from
from warmcell.cli.table import print_checks


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@setting_flags(*VM_SETTINGS)
def doctor(as_json: bool, **flags: object) -> None:
    """Say what this host can do, which backend it gets, and why. Builds nothing."""
    from warmcell.audit.doctor import examine

    report = run_async(examine(settings_from(flags)))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        print_checks(report)
    sys.exit(0 if report.ok else 1)
