"""A cluster's bucket, reached as the AWS_* variables say. Its methods block."""

import contextlib
import datetime
import logging
import os
from collections.abc import Iterator

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from warmcell.errors import IntegrityError, Unavailable

TIMEOUT = 60  # seconds, for one object
RETRIES = 3

_FAILURES = BaseError, FileNotFoundError

log = logging.getLogger(__name__)


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with self._starting():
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
        with self._starting():
            obstore.list_with_delimiter(self._store)

    def put(self, name: str, content: bytes) -> None:
        with self._translating():
            obstore.put(self._store, name, content, use_multipart=False)

    def get(self, name: str, span: range | None = None) -> bytes:
        with self._translating(name):
            if span:
                return bytes(obstore.get_range(self._store, name, start=span.start, end=span.stop))
            return bytes(obstore.get(self._store, name).bytes())

    def remove_all(self, prefix: str) -> None:
        with self._translating():
            for page in obstore.list(self._store, prefix):
                obstore.delete(self._store, [found["path"] for found in page])

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Only the operator sees these errors, so they give the cause."""
        try:
            yield
        except _FAILURES as error:
            fix = "try again, or check `store_url` and the AWS_* variables"
            raise Unavailable(f"cannot use {self._url} ({_cause(error)}); {fix}", "store") from None

    @contextlib.contextmanager
    def _translating(self, needed: str = "") -> Iterator[None]:
        """Any owner may see these, so the cause, which names the endpoint, goes only to the log."""
        try:
            yield
        except _FAILURES as error:
            if needed and isinstance(error, FileNotFoundError):
                raise IntegrityError(f"the bucket's {needed} is missing; put it back from a backup") from None
            log.warning("the bucket is out of reach: %s: %s", self._url, _cause(error))
            raise Unavailable("the cluster's bucket is out of reach; try again", "store") from None


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0][:400]
