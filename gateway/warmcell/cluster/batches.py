"""Which of the bucket's batches are in use. The functions here block.

A batch has a row before it has an object, and only a batch whose row says so is swept. So a worker that dies
leaves nothing unaccounted for, and an empty or older database deletes nothing that it does not know.
"""

import secrets

from warmcell.cluster.bucket import Bucket
from warmcell.cluster.packs import Listing
from warmcell.cluster.postgres import NOW, Postgres
from warmcell.errors import Unavailable
from warmcell.storage.schema import Run

_AT_ONCE = 100


def begin(database: Postgres, user: str) -> str:
    """A prefix that has never been written to. It is garbage until `keep`."""
    prefix = f"{user}/{secrets.token_hex(16)}"
    database.run(f"INSERT INTO batches VALUES (?, ?, {NOW})", prefix, user)
    return prefix


def keep(run: Run, user: str, listing: Listing) -> None:
    """Keep the batches that a listing needs, and let the user's others go."""
    needed = list(listing.batches)
    kept = run(
        "UPDATE batches SET unused_since = NULL WHERE user_id = ? AND prefix = ANY(?) RETURNING 1",
        user,
        needed,
    )
    if len(kept) < len(needed):
        raise Unavailable("an upload took longer than `store_retention`, and was swept; try again")
    run(
        f"""UPDATE batches SET unused_since = {NOW}
        WHERE user_id = ? AND unused_since IS NULL AND prefix <> ALL(?)""",
        user,
        needed,
    )


def sweep(database: Postgres, bucket: Bucket, retention: float) -> bool:
    """Delete some of what has been unused for that long, and say whether there may be more."""
    doomed = database.run(
        f"""UPDATE batches SET user_id = NULL WHERE prefix IN (
            SELECT prefix FROM batches WHERE unused_since < (SELECT {NOW}) - ? LIMIT ? FOR UPDATE SKIP LOCKED
        ) RETURNING prefix""",
        retention,
        _AT_ONCE,
    )
    for (prefix,) in doomed:
        bucket.remove_all(prefix)
        database.run("DELETE FROM batches WHERE prefix = ?", prefix)
    return len(doomed) == _AT_ONCE
