"""Reading the rows of parquet and Arrow files as plain Python values."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from envlib.data.text import open_bytes
from envlib.runtime.errors import DistaffError, first_line

BATCH_ROWS = 64


def parquet_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and the fields of each row of a parquet file."""
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from batch_values(str(path), table.iter_batches(BATCH_ROWS, use_threads=False))
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise DistaffError(f"{path} is not a readable parquet file: {first_line(error)}") from None


def arrow_values(path: Path, is_stream: bool) -> Iterator[tuple[str, Any]]:
    """Yield the location and the fields of each row of a file in Arrow's stream format or its file format."""
    import pyarrow.ipc

    try:
        with open_bytes(path) as file:
            if is_stream:
                batches = pyarrow.ipc.open_stream(file)
            else:
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            yield from batch_values(str(path), batches)
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise DistaffError(f"{path} is not a readable Arrow file: {first_line(error)}") from None


def batch_values(source: str, batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the location and the fields of each row of Arrow record batches or tables."""
    index = 0
    slices = (
        batch.slice(start, BATCH_ROWS) for batch in batches for start in range(0, len(batch), BATCH_ROWS)
    )
    try:
        for batch in slices:
            for row in _rows(batch):
                yield f"{source}, row {index}", row
                index += 1
    except UnicodeDecodeError:
        raise DistaffError(f"{source}, row {index}: this is not UTF-8 text. Save the file again") from None
    except json.JSONDecodeError as error:
        raise DistaffError(f"{source}, row {index}: a JSON column is not valid JSON ({error.msg})") from None


def _rows(batch: Any) -> Iterable[dict[str, Any]]:
    """Convert a batch at once if Arrow can. It leaves JSON columns as text, and rejects lone surrogates."""
    if not any("arrow.json" in str(column_type) for column_type in batch.schema.types):
        try:
            return batch.to_pylist()
        except UnicodeDecodeError:
            pass
    columns = list(zip(batch.schema.names, batch.columns, strict=True))
    return ({name: _value(column[index]) for name, column in columns} for index in range(len(batch)))


def _value(scalar: Any) -> Any:
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.StringScalar):
        return scalar.as_buffer().to_pybytes().decode(errors="surrogatepass")
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(item) for name, item in scalar.items()}
    if isinstance(scalar, pyarrow.MapScalar):
        return [(_value(pair[0]), _value(pair[1])) for pair in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return [_value(item) for item in scalar.values]
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return _value(scalar.value)
    if getattr(scalar.type, "extension_name", None) == "arrow.json":
        return json.loads(_value(scalar.value))
    return scalar.as_py()
