"""Owners' tokens. Only digests are stored, and each use reads the database, so a change holds at once."""

import hashlib
import hmac
import re
import secrets
import threading
import time
from pathlib import Path
from typing import Any, Self

import msgspec

from warmcell.errors import InvalidInput, LimitExceeded, NotFound
from warmcell.storage.database import Database, Sql

ADMIN = "admin"
MAX_FOR_A_KERNEL = 100
PREFIXES = ("wc_", "e2b_")

_OWNER = re.compile(r"\w[\w.@+-]{0,127}")
_SPELLING = "wc_{}_{}"  # its id, and its secret part


class Token(msgspec.Struct, frozen=True):
    """Who is calling."""

    id: str
    owner: str
    admin: bool = False
    created: float = 0
    expires: float | None = None
    kernel: str | None = None  # the only one that it reaches
    parent: str | None = None  # the token that minted it, and that it ends with

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()

    @property
    def is_hubs(self) -> bool:
        """Whether it is JupyterHub's, and so has no row."""
        return self.id.startswith("hub-")


class Tokens:
    """Its methods block."""

    def __init__(self, database: Sql, writer: Sql, salt: bytes, admin_token: str | None = None) -> None:
        self.database, self._writer = database, writer
        self._minting = threading.Lock()
        self._admin_digest = _digest(admin_token) if admin_token else ""
        # Its id changes with it, so that what it has minted ends when it is replaced.
        salted = hashlib.scrypt(self._admin_digest.encode(), salt=salt, n=1024, r=8, p=1)
        self._admin = Token(f"setting-{salted.hex()[:8]}", ADMIN, admin=True)

    @classmethod
    def in_folder(cls, folder: Path, admin_token: str | None = None) -> Self:
        # A write waits for the disk, so it has a connection of its own, and may be made in a thread.
        return cls(Database(folder), Database(folder), bytes(folder), admin_token)

    @classmethod
    def in_cluster(cls, database: Sql, admin_token: str | None = None) -> Self:
        return cls(database, database, b"cluster", admin_token)

    def close(self) -> None:
        self.database.close()
        self._writer.close()

    def open(self) -> None:
        """Connect now, so that a later shortage of descriptors does not lock the owners out."""
        self._select("1 = 0")

    def create(
        self, owner: str, *, admin: bool = False, expires_in: float | None = None, for_e2b: bool = False
    ) -> str:
        if not _OWNER.fullmatch(owner):
            raise InvalidInput(f"{owner!r} cannot name an owner; use up to 128 letters, digits and . _ @ + -")
        if owner == ADMIN and not admin:
            raise InvalidInput(
                f"{ADMIN!r} owns the kernels of the `token` setting; add --admin, or choose another name"
            )
        now = time.time()
        token = Token(secrets.token_hex(6), owner, admin, now, now + expires_in if expires_in else None)
        return self._insert(token, "e2b_{}{}" if for_e2b else _SPELLING)

    def mint(self, parent: Token, kernel_id: str, expires_in: float) -> tuple[str, Token]:
        with self._minting:
            now = time.time()
            self._run("DELETE FROM tokens WHERE kernel IS NOT NULL AND expires < ?", now)
            if len(self._run("SELECT id FROM tokens WHERE kernel = ?", kernel_id)) >= MAX_FOR_A_KERNEL:
                raise LimitExceeded(
                    f"a kernel may have {MAX_FOR_A_KERNEL} tokens; wait for one to expire", "tokens"
                )
            expires = min(now + expires_in, parent.expires or now + expires_in)
            ends_with = None if parent.is_hubs else parent.id
            token = Token(secrets.token_hex(6), parent.owner, False, now, expires, kernel_id, ends_with)
            return self._insert(token), token

    def all(self) -> list[Token]:
        return self._select("1 = 1 ORDER BY created")

    def revoke(self, id: str) -> None:
        if not self._select("id = ?", id):
            raise NotFound("there is no token with that id; `warmcell token list` shows the ids")
        self._run("DELETE FROM tokens WHERE id = ? OR parent = ?", id, id)

    def admin_for(self, secret: str) -> Token | None:
        """The `token` setting's, which needs no database."""
        return self._admin if hmac.compare_digest(_digest(secret), self._admin_digest) else None

    def identify(self, secret: str) -> Token | None:
        return self._if_good(self._select("digest = ?", _digest(secret)))

    def find(self, id: str) -> Token | None:
        """The token with this id, if it is still good."""
        return self._admin if id == self._admin.id else self._if_good(self._select("id = ?", id))

    def holds(self, token: Token) -> bool:
        """Whether a token that was once good still is."""
        return not self.ended({token})

    def ended(self, tokens: set[Token]) -> set[Token]:
        """Those that were once good, and are no longer."""
        gone = self._missing({id for token in tokens for id in (token.id, token.parent)})
        return {token for token in tokens if token.has_expired or gone & {token.id, token.parent}}

    def _if_good(self, found: list[Token]) -> Token | None:
        return next((one for one in found if not (one.has_expired or self._missing({one.parent}))), None)

    def _missing(self, ids: set[str | None]) -> set[str | None]:
        ids = ids - {None, self._admin.id}
        found = self._select(f"id IN ({', '.join('?' * len(ids))})", *ids) if ids else []
        return ids - {token.id for token in found}

    def _insert(self, token: Token, spelling: str = _SPELLING) -> str:
        secret = spelling.format(token.id, secrets.token_hex(24))
        id, owner, admin, *rest = msgspec.structs.astuple(token)
        values = id, owner, int(admin), *rest, _digest(secret)
        self._run("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *values)
        return secret

    def _select(self, condition: str, *values: object) -> list[Token]:
        rows = self._run(
            f"SELECT {', '.join(Token.__struct_fields__)} FROM tokens WHERE {condition}", *values
        )
        return [Token(id, owner, bool(admin), *rest) for id, owner, admin, *rest in rows]

    def _run(self, statement: str, *values: object) -> list[Any]:
        return (self.database if statement.startswith("SELECT") else self._writer).run(statement, *values)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
