"""warmcell token"""

import contextlib
import getpass
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from warmcell.cli import cluster
from warmcell.cli.common import json_flag, print_json, print_table, setting_flags, settings_from
from warmcell.protocol.message import timestamp
from warmcell.settings import seconds

if TYPE_CHECKING:
    from warmcell.server.tokens import Tokens


@click.group()
def token() -> None:
    """Manage owners' tokens. A running gateway follows at once."""


@token.command()
@click.argument("owner")
@click.option("--admin", is_flag=True, help="It reaches every owner's kernels, and the metrics.")
@click.option("--expires", type=seconds, metavar="S", help="It ends after this many seconds; 0 = never.")
@click.option("--e2b", is_flag=True, help="Spell it as E2B's SDK expects a key to be.")
@setting_flags("state_dir", "home", "database_url")
def create(owner: str, admin: bool, expires: float | None, e2b: bool, **flags: object) -> None:
    """Print a new token for OWNER. It cannot be shown again."""
    with _tokens(flags, "create token", owner=owner, admin=admin) as tokens:
        click.echo(tokens.create(owner, admin=admin, expires_in=expires, for_e2b=e2b))


@token.command("list")
@json_flag
@setting_flags("state_dir", "home", "database_url")
def list_tokens(as_json: bool, **flags: object) -> None:
    """List the tokens, by id."""
    with _tokens(flags) as tokens:
        found = [
            {
                "id": token.id,
                "owner": token.owner,
                "reach": token.kernel or ("admin" if token.admin else "owner"),
                "created_at": timestamp(token.created),
                "expires_at": timestamp(token.expires) if token.expires else None,
            }
            for token in tokens.all()
        ]
    if as_json:
        print_json(found)
    else:
        print_table(
            ("ID", "OWNER", "REACH", "CREATED", "EXPIRES"),
            ([cell or "-" for cell in row.values()] for row in found),
        )


@token.command()
@click.argument("id")
@setting_flags("state_dir", "home", "database_url")
def revoke(id: str, **flags: object) -> None:
    """End a token, those that it has minted, and their open connections."""
    with _tokens(flags, "revoke token", token=id) as tokens:
        tokens.revoke(id)


@contextlib.contextmanager
def _tokens(flags: dict[str, object], action: str = "", **about: object) -> Iterator["Tokens"]:
    from warmcell._util import scratch
    from warmcell.server.audit_log import Audit
    from warmcell.server.tokens import Tokens

    settings = settings_from(flags)
    folder = scratch.private_folder(settings.state_folder, "state_dir")
    if settings.database_url:
        with cluster.needing_the_extra():
            from warmcell.cluster.shared import open_database
        with open_database(settings) as database:
            yield Tokens.in_cluster(database)
    else:
        with contextlib.closing(Tokens.in_folder(folder)) as tokens:
            yield tokens
    if action:
        with contextlib.closing(Audit(folder)) as audit:
            audit.record(action, None, host_user=getpass.getuser(), **about)
