"""Each kernel's data key, which encrypts its snapshots and its `env`.

The manifest holds it wrapped by the host key. So a bundle opens wherever that key is, and giving it to
another key means rewriting the manifest alone.
"""

import dataclasses
import hmac
import os
from pathlib import Path
from typing import Self

import msgspec

from warmcell.errors import IntegrityError
from warmcell.storage import hostkey

_NONCE = 12


class WrappedKey(msgspec.Struct, frozen=True):
    host_key: str  # the id of the key that opens it
    sealed: bytes


@dataclasses.dataclass(frozen=True, slots=True)
class DataKey:
    kernel_id: str
    secret: bytes = dataclasses.field(default_factory=lambda: os.urandom(32), repr=False)

    def derive(self, purpose: bytes) -> bytes:
        """A key for one purpose."""
        return hmac.digest(self.secret, purpose, "sha256")

    def wrap(self, home: Path) -> WrappedKey:
        sealed = seal(hostkey.derive(home, b"wrap"), self.secret, self.kernel_id)
        return WrappedKey(hostkey.ids(home)[0], sealed)

    @classmethod
    def unwrap(cls, home: Path, kernel_id: str, wrapped: WrappedKey) -> Self:
        known = dict(zip(hostkey.ids(home), hostkey.derive_all(home, b"wrap"), strict=True))
        if wrapped.host_key not in known:
            raise IntegrityError(
                f"it belongs to another host key ({wrapped.host_key[:16]}); use the `home` that made it"
            )
        return cls(kernel_id, unseal(known[wrapped.host_key], wrapped.sealed, kernel_id, "data key"))


def seal(key: bytes, plain: bytes, kernel_id: str) -> bytes:
    """Encrypt a small value, so that it opens only for this kernel."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # a notebook's start does without it

    nonce = os.urandom(_NONCE)
    return nonce + AESGCM(key).encrypt(nonce, plain, kernel_id.encode())


def unseal(key: bytes, sealed: bytes, kernel_id: str, what: str) -> bytes:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key).decrypt(sealed[:_NONCE], sealed[_NONCE:], kernel_id.encode())
    except (InvalidTag, ValueError):
        raise IntegrityError(
            f"its {what} is damaged, or belongs to another host key; use the `home` that made it"
        ) from None
