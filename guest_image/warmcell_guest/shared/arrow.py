"""DataFrames as Arrow files, for both sides. Unlike a pickle, reading one runs none of its writer's code."""

import json
from typing import Any

_NAMES = b"warmcell.columns"
_FREE_CELLS = 10_000_000


def to_arrow(frame: Any) -> bytes:
    import pyarrow

    names = list(frame.columns)
    if repeated := len(set(names)) < len(names):  # as a SQL join leaves them, and Arrow refuses
        frame = frame.set_axis([f"column {number}" for number in range(len(names))], axis=1)
    table = pyarrow.Table.from_pandas(frame)
    if repeated:
        table = table.replace_schema_metadata(
            {**table.schema.metadata, _NAMES: json.dumps(names, default=str)}
        )
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def from_arrow(data: bytes) -> Any:
    import pyarrow

    table = pyarrow.ipc.open_file(data).read_all()
    # A column of nulls takes no space in a file, however long it is.
    if table.num_rows * max(table.num_columns, 1) > 8 * len(data) + _FREE_CELLS:
        raise ValueError(f"{len(data)} bytes claim to hold {table.num_rows} rows")
    table.validate(full=True)
    names = (table.schema.metadata or {}).get(_NAMES)
    return table.to_pandas().set_axis(json.loads(names), axis=1) if names else table.to_pandas()
