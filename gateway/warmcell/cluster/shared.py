"""What all of a cluster's hosts share: the database, the bucket and the key."""

import contextlib
import dataclasses
from collections.abc import Iterator

from warmcell.cluster import keyring
from warmcell.cluster.bucket import Bucket
from warmcell.cluster.postgres import Postgres
from warmcell.cluster.templates import Templates
from warmcell.cluster.trees import Trees
from warmcell.errors import InvalidInput
from warmcell.settings import Settings
from warmcell.storage import artifacts, hostkey


@dataclasses.dataclass(frozen=True)
class Cluster:
    database: Postgres
    bucket: Bucket
    trees: Trees
    templates: Templates


@contextlib.contextmanager
def open_database(settings: Settings) -> Iterator[Postgres]:
    if not settings.database_url:
        raise InvalidInput("this needs the cluster's `database_url`; give --database-url")
    with contextlib.closing(Postgres(settings.database_url)) as database:
        database.migrate()
        yield database


@contextlib.contextmanager
def open_cluster(settings: Settings) -> Iterator[Cluster]:
    """Within this, what is built in `home` is the cluster's."""
    if not settings.store_url:
        raise InvalidInput("this needs the cluster's `store_url`; give --store-url s3://BUCKET/PREFIX")
    home, bucket = settings.home, Bucket(settings.store_url)
    hostkey.use(home, settings.host_key)
    with open_database(settings) as database:
        bucket.check()
        keyring.check(database, home)
        trees = Trees(database, bucket, home)
        artifacts.mirrors[home] = templates = Templates(database, trees, home)
        try:
            yield Cluster(database, bucket, trees, templates)
        finally:
            del artifacts.mirrors[home]
