"""Read Parquet files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptqflow.data.files.limits import check_bytes
from ptqflow.utils.errors import InputError, brief

# Rows are unpacked in small batches, so that a file over the size limit is refused early.
BATCH_ROWS = 256
FEWER_ROWS = "Save only the rows in use: a few thousand are enough."


def read_parquet(path: Path, max_bytes: int) -> tuple[list[str], list[list[Any]]]:
    """Return the names of the columns, and each row's values."""
    with _opened(path) as file:
        for column in file.schema:
            if column.path.endswith(".bytes"):
                name = column.path.partition(".")[0]
                raise InputError(
                    f"{path} has images or audio embedded in column {name!r}, which is not "
                    "supported.\nSave each row's bytes as a file, with a CSV of their names and "
                    "labels, and give that."
                )
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_bytes(path, sum(group.total_byte_size for group in groups), max_bytes, FEWER_ROWS)
        # pandas stores its row numbers under such names.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        rows, size = list[list[Any]](), 0
        for batch in file.iter_batches(BATCH_ROWS, columns=names):
            # A repeated value is stored once, so the size in the metadata is only a lower bound.
            check_bytes(path, size := size + batch.nbytes, max_bytes, FEWER_ROWS)
            rows += map(list, zip(*(column.to_pylist() for column in batch.columns), strict=True))
        return names, rows


def class_names(path: Path) -> list[str]:
    """Return the class names that Hugging Face's `datasets` stores for the column `label`."""
    with _opened(path) as file:
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return list(metadata.get("info", {}).get("features", {}).get("label", {}).get("names", []))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # pyarrow is slow to import, so only runs that read Parquet pay for it.
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as source, pyarrow.parquet.ParquetFile(source) as file:
            yield file
    except (OSError, UnicodeDecodeError, json.JSONDecodeError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} cannot be read as Parquet: {brief(error, 120)}\nSave or download it again."
        ) from error
