"""The one schema, for SQLite and PostgreSQL, as the migrations that make it. Add one; change none.

A migration only adds, so workers of two releases can share a database while they are being replaced.
One host uses only the tables of the first.
"""

from collections.abc import Callable
from typing import Any

Run = Callable[..., list[Any]]  # takes a statement, and a value for each `?` in it

MIGRATIONS = (
    """
    CREATE TABLE IF NOT EXISTS kernels (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS tokens (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, admin INTEGER NOT NULL, created DOUBLE PRECISION NOT NULL,
        expires DOUBLE PRECISION, kernel TEXT, parent TEXT, digest TEXT NOT NULL UNIQUE
    )
    """,
    """
    CREATE INDEX tokens_by_kernel ON tokens (kernel);
    CREATE INDEX tokens_by_expiry ON tokens (expires);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE workers (
        id TEXT PRIMARY KEY, boot TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL, model TEXT NOT NULL
    );

    CREATE TABLE placements (
        kernel TEXT PRIMARY KEY REFERENCES kernels ON DELETE CASCADE,
        owner TEXT NOT NULL,
        alias TEXT,
        position TEXT COLLATE {bytewise} NOT NULL,
        data_key TEXT NOT NULL,
        holder TEXT REFERENCES workers ON DELETE SET NULL,
        last_holder TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        revision BIGINT NOT NULL DEFAULT 0,
        platform TEXT NOT NULL,
        model TEXT,
        listing TEXT,
        files_from DOUBLE PRECISION NOT NULL DEFAULT 0,
        expires DOUBLE PRECISION,
        due DOUBLE PRECISION NOT NULL DEFAULT 0,
        stored_mib DOUBLE PRECISION NOT NULL DEFAULT 0,
        vm_memory_mib BIGINT NOT NULL DEFAULT 0,
        vm_stored_mib DOUBLE PRECISION NOT NULL DEFAULT 0,
        UNIQUE (alias, owner)
    );
    CREATE INDEX placements_in_order ON placements (position);
    CREATE INDEX placements_by_owner ON placements (owner, position);
    CREATE INDEX placements_by_holder ON placements (holder) WHERE holder IS NOT NULL;
    CREATE INDEX placements_awake ON placements (owner) WHERE vm_memory_mib > 0;
    CREATE INDEX placements_due ON placements (due) WHERE holder IS NULL;
    CREATE TABLE labels (
        kernel TEXT NOT NULL REFERENCES kernels ON DELETE CASCADE, name TEXT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (kernel, name)
    );
    CREATE INDEX labels_by_value ON labels (name, value);
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY, kernel TEXT NOT NULL REFERENCES kernels ON DELETE CASCADE,
        owner TEXT NOT NULL, path_digest TEXT NOT NULL, session TEXT NOT NULL
    );
    CREATE INDEX sessions_by_kernel ON sessions (kernel);
    CREATE INDEX sessions_by_path ON sessions (owner, path_digest);

    CREATE TABLE counts (owner TEXT PRIMARY KEY, kernels BIGINT NOT NULL);
    CREATE TABLE reservations (
        id TEXT PRIMARY KEY, worker TEXT NOT NULL REFERENCES workers ON DELETE CASCADE,
        owner TEXT NOT NULL, stored_mib DOUBLE PRECISION NOT NULL
    );

    CREATE TABLE batches (prefix TEXT PRIMARY KEY, user_id TEXT, unused_since DOUBLE PRECISION);
    CREATE INDEX batches_by_user ON batches (user_id);
    CREATE INDEX batches_unused ON batches (unused_since) WHERE unused_since IS NOT NULL;
    CREATE TABLE trees (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, data_key TEXT NOT NULL, listing TEXT NOT NULL,
        stored_mib DOUBLE PRECISION NOT NULL, used DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX trees_by_owner ON trees (owner);
    CREATE TABLE needs (
        user_id TEXT NOT NULL, tree TEXT NOT NULL REFERENCES trees, PRIMARY KEY (user_id, tree)
    );
    CREATE INDEX needs_by_tree ON needs (tree);
    CREATE TABLE builds (inputs TEXT PRIMARY KEY, tree TEXT NOT NULL REFERENCES trees ON DELETE CASCADE);
    CREATE TABLE recipes (name TEXT PRIMARY KEY, recipe TEXT NOT NULL);
    CREATE TABLE entries (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, owner TEXT NOT NULL, name TEXT NOT NULL,
        shared INTEGER NOT NULL, data_key TEXT, entry TEXT NOT NULL, UNIQUE (kind, owner, name)
    );
    CREATE UNIQUE INDEX entries_shared ON entries (kind, name) WHERE shared = 1
    """,
)


def migrate(run: Run, bytewise: str) -> None:
    """Apply what is missing. The caller has begun a transaction that keeps others from doing the same.

    `bytewise` is the database's name for the collation that compares bytes.
    """
    run("CREATE TABLE IF NOT EXISTS migrations (number INTEGER PRIMARY KEY)")
    for number in range(len(run("SELECT number FROM migrations")) + 1, len(MIGRATIONS) + 1):
        for statement in MIGRATIONS[number - 1].format(bytewise=bytewise).split(";"):
            run(statement)
        run("INSERT INTO migrations VALUES (?)", number)
