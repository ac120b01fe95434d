"""Opens a table file by its suffix, or a folder of pictures or recordings as a table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from headgauge.data.sources.delimited import delimited_records
from headgauge.data.sources.files import files_in
from headgauge.data.sources.hub import declared_classes
from headgauge.data.sources.json_files import json_table, parse_json
from headgauge.data.sources.records import ColumnHints, RawRecord, RawTable
from headgauge.errors import HeadgaugeError, first_line

_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def _delimited_table(path: Path, hints: ColumnHints) -> RawTable:
    return RawTable(source=str(path), records=delimited_records(path, hints), is_all_text=True)


def _parquet_table(path: Path, _hints: ColumnHints) -> RawTable:
    """Opens a Parquet file, with the class names that the `datasets` library has stored in it."""
    with _parquet_file(path) as file:
        stored = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}").decode()
    features = parse_json(stored, f"The metadata of {path}").get("info", {}).get("features")
    return RawTable(
        source=str(path), records=_parquet_records(path), class_names=declared_classes(features)
    )


def _parquet_records(path: Path) -> Iterator[RawRecord]:
    with _parquet_file(path) as file:
        rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
        for number, cells in enumerate(rows, 1):
            yield RawRecord(f"row {number} of {path}", cells)


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise HeadgaugeError(
            f"{path} is not a readable Parquet file ({first_line(error)})."
        ) from error


TABLE_FORMATS: dict[str, Callable[[Path, ColumnHints], RawTable]] = {
    ".csv": _delimited_table,
    ".tsv": _delimited_table,
    ".jsonl": json_table,
    ".ndjson": json_table,
    ".json": json_table,
    ".parquet": _parquet_table,
}


def file_table(path: Path, hints: ColumnHints) -> RawTable:
    """Opens a file whose suffix is one of `TABLE_FORMATS`."""
    open_table = TABLE_FORMATS[path.suffix.lower()]
    return replace(open_table(path, hints), file_folder=path.parent)


def folder_table(
    folder: Path,
    files: Sequence[Path],
    hints: ColumnHints,
    *,
    class_column: str | None,
    is_audio: bool,
) -> RawTable:
    """Returns the table of a folder's metadata file, or else a record for each of `files`.

    Without metadata, the name of each file's subfolder goes into `class_column`.
    """
    metadata = [path for path in sorted(folder.iterdir()) if path.name.lower() in _METADATA_FILES]
    n_other_files = len(files_in(folder)) - len(files)
    if metadata:
        records = file_table(metadata[0], hints).records
        n_other_files -= 1
    else:
        records = _listed_records(folder, files, class_column)
    notes = []
    if n_other_files:
        files_were = "files were" if n_other_files > 1 else "file was"
        notes.append(f"{n_other_files} other {files_were} passed over.")
    return RawTable(
        source=str(folder),
        records=records,
        notes=tuple(notes),
        media_folder=folder,
        is_audio=is_audio,
    )


def _listed_records(
    folder: Path, files: Sequence[Path], class_column: str | None
) -> Iterator[RawRecord]:
    has_subfolders = any(file.parent != folder for file in files)
    for file in files:
        cells: dict[str, Any] = {"file_name": file}
        if class_column and has_subfolders:
            subfolder = None if file.parent == folder else file.relative_to(folder).parts[0]
            cells[class_column] = subfolder
        yield RawRecord(str(file), cells)
