"""A cluster's bucket, reached as the AWS_* variables say. Its methods block."""

import contextlib
import datetime
import os
from collections.abc import Iterator

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from warmcell.errors import IntegrityError, Unavailable

TIMEOUT = 60  # seconds, for one object
RETRIES = 3


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with self._translating(""):
            self._store = S3Store.from_url(
                self._url,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": datetime.timedelta(seconds=TIMEOUT),
                },
                retry_config={"max_retries": RETRIES, "retry_timeout": datetime.timedelta(seconds=TIMEOUT)},
            )

    def check(self) -> None:
        """Fail now, if its address or its keys are wrong."""
        with self._translating(""):
            obstore.list_with_delimiter(self._store)

    def put(self, name: str, content: bytes) -> None:
        with self._translating(""):
            obstore.put(self._store, name, content, use_multipart=False)

    def get(self, name: str, span: range | None = None) -> bytes:
        with self._translating(name):
            if span:
                return bytes(obstore.get_range(self._store, name, start=span.start, end=span.stop))
            return bytes(obstore.get(self._store, name).bytes())

    def remove_all(self, prefix: str) -> None:
        with self._translating(""):
            for page in obstore.list(self._store, prefix):
                obstore.delete(self._store, [found["path"] for found in page])

    @contextlib.contextmanager
    def _translating(self, needed: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            if needed and isinstance(error, FileNotFoundError):
                raise IntegrityError(f"{self._url}/{needed} is missing; put it back from a backup") from None
            fix = "try again, or check `store_url` and the AWS_* variables"
            cause = str(error).partition("\n")[0][:400]
            raise Unavailable(f"cannot use {self._url} ({cause}); {fix}", "store") from None
