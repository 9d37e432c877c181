"""What a gateway tells a caller about itself, and an admin about everyone."""

import msgspec


class CallerModel(msgspec.Struct):
    owner: str
    admin: bool
    kernel: str | None  # the only one that its token reaches
    sizes: dict[str, list[dict[str, int]]]  # that it may ask for, by kernelspec. The default is first


class Use(msgspec.Struct):
    """What is in use, as `max_FIELD` and `owner_max_FIELD` count it; or those limits, where 0 is none."""

    kernels: int = 0
    running: int = 0
    memory_mib: int = 0
    stored_mib: float = 0

    def add(self, *amounts: float) -> None:
        for field, amount in zip(self.__struct_fields__, amounts, strict=True):
            setattr(self, field, getattr(self, field) + amount)


class UsageModel(msgspec.Struct):
    total: Use
    limits: Use  # in a cluster, only `kernels`: the rest are each worker's
    owners: dict[str, Use]
    owner_limits: Use
