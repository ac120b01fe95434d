"""Where tables come from. A source yields raw records, and leaves their meaning to `columns`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from headgauge.data.sources.files import files_in
from headgauge.data.sources.hub import declared_classes, open_hub, unformatted, usual_split
from headgauge.data.sources.table_files import (
    Record,
    is_json_document,
    load_json,
    parquet_features,
    plain_name,
    read_records,
)
from headgauge.data.tables import cells, names
from headgauge.errors import HeadgaugeError, some

READY_INPUTS = {"input_ids", "pixel_values", "features", "input_features", "input_values"}
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


@dataclass(frozen=True)
class Table:
    source: str
    records: Iterator[Record]  # Read once, and only as far as needed.
    folder: Path | None = None  # Whose files the records name.
    audio: bool = False  # Whether those are recordings, not pictures.
    notes: tuple[str, ...] = ()
    beside: Path | None = None  # The folder of the table's own file.
    # The names that a column's numbers stand for, where the source declares them.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)


def file_table(path: Path, known: Set[str], *, words: bool) -> Table:
    """`words` says that the model takes lists of words, so that a list need not be a column."""
    if is_json_document(path):
        table = _document(load_json(path), str(path), known, words)
    else:
        table = Table(str(path), read_records(path, known))
    features = parquet_features(path) if path.suffix.lower() == ".parquet" else None
    return replace(table, beside=path.parent, class_names=declared_classes(features))


def _document(value: Any, source: str, known: Set[str], words: bool) -> Table:
    """A list of rows, bare or under a key; a dict of columns; or one row."""
    if not isinstance(value, dict):
        rows = value if isinstance(value, list) else [value]
        return _numbered(({"text": r} if isinstance(r, str) else r for r in rows), source)
    if {"columns", "data"} <= value.keys() and isinstance(value["data"], list):
        pairs = (zip(value["columns"], row, strict=False) for row in value["data"])
        return _numbered(map(dict, pairs), source)
    if value and all(isinstance(inner, dict) for inner in value.values()):
        if not known & {*map(plain_name, value)}:  # Rows under their ids.
            return _numbered(value.values(), source)
        index = dict.fromkeys(itertools.chain(*value.values()))  # As pandas writes columns.
        return _numbered(({k: v.get(i) for k, v in value.items()} for i in index), source)
    lists = [k for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if lists and not known & {*map(plain_name, value)}:
        key, notes = usual_split(lists)
        return replace(_numbered(value[key], source), notes=notes)
    return _numbered(_rows_of(value, source, words), source)


def folder_table(
    folder: Path, files: Sequence[Path], known: Set[str], *, class_column: str | None, audio: bool
) -> Table:
    """Its metadata, or else a record for each file, with its subfolder as `class_column`."""
    metadata = next((p for p in sorted(folder.iterdir()) if p.name.lower() in _METADATA), None)
    records = read_records(metadata, known) if metadata else _listing(folder, files, class_column)
    stray = len(files_in(folder)) - len(files) - bool(metadata)
    note = f"{stray} other file{'s were' if stray > 1 else ' was'} passed over."
    return Table(str(folder), records, folder, audio, (note,) if stray else ())


def _listing(folder: Path, files: Sequence[Path], class_column: str | None) -> Iterator[Record]:
    classes = [next(iter(file.relative_to(folder).parts[:-1]), None) for file in files]
    column = class_column if any(classes) else None
    for file, name in zip(files, classes, strict=True):
        yield Record(str(file), {"file_name": file} | ({column: name} if column else {}))


def is_data_set(data: Any) -> bool:
    return hasattr(data, "column_names") and hasattr(data, "features")


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "to_dict")


def frame_table(frame: Any) -> Table:
    if hasattr(frame, "to_dicts"):  # Polars.
        return _numbered(frame.to_dicts(), "the table")
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise HeadgaugeError(f"The table has two columns named {twice!r}; rename one.")
    # One missing value makes pandas hold whole numbers as floats, and 53 is not spelled "53.0".
    gaps = frame.columns[frame.isna().any()]
    frame = frame.astype(frame[gaps].convert_dtypes().dtypes.to_dict()) if len(gaps) else frame
    plain = frame.astype(object).where(frame.notna(), None)
    rows = (dict(zip(frame.columns, row, strict=True)) for row in plain.itertuples(False, None))
    return _numbered(rows, "the table")


def data_set_table(data: Any) -> Table:
    table = _numbered(unformatted(data), "the data set")
    return replace(table, class_names=declared_classes(data.features))


def hub_table(name: str) -> Table:
    rows, features, notes = open_hub(name)
    return replace(_numbered(rows, name), notes=notes, class_names=declared_classes(features))


def is_raw(item: Any) -> bool:
    """Whether an item is text, a picture or a record of those, and not input that is ready."""
    if not isinstance(item, Mapping):
        is_list = isinstance(item, list | tuple) and len(item) > 0
        return isinstance(item[0] if is_list else item, str | Image.Image)
    raw = (str, list, tuple, Mapping, Image.Image)
    holds_text = (
        isinstance(cell, raw) or getattr(getattr(cell, "dtype", None), "kind", "f") in "OUT"
        for key, cell in item.items()
        if key != "masks"
    )
    return not READY_INPUTS & item.keys() and any(holds_text)


def item_table(items: Iterable[Any], *, batched: bool, words: bool) -> Table:
    """Strings, pictures or records. If `batched`, a dict may hold a list for each column."""

    def rows(item: Any) -> Iterable[Any]:
        if isinstance(item, Mapping):
            return _rows_of(item, "the data", words) if batched else [item]
        if isinstance(item, Image.Image):
            return [{"image": item}]
        if isinstance(item, list | tuple) and not words:
            raise HeadgaugeError(
                f"The data holds a {type(item).__name__} of {len(item)} items, which could be "
                "texts, a pair or a text and its label; make each row a dict, with keys such as "
                "text, text_pair and label."
            )
        return [{"text": item}]

    return _numbered(itertools.chain.from_iterable(map(rows, items)), "the list")


def _rows_of(item: Mapping[str, Any], source: str, words: bool) -> Iterable[Mapping[str, Any]]:
    """The rows of a dict of columns, as `dataset[:3]` gives; or the dict, if it is one row."""
    columns = {key: cells.native(cell) for key, cell in item.items()}
    if not columns or not all(isinstance(cell, list | tuple) for cell in columns.values()):
        return [item]
    for key, column in columns.items():
        is_word = (isinstance(cell, str) and " " not in cell for cell in column)
        is_sentence = words and plain_name(str(key)) in (*names.WORDS, "text") and all(is_word)
        if is_sentence or any(map(cells.is_message, column[:1])):
            return [item]
    if len({len(column) for column in columns.values()}) > 1:
        lengths = some(f"{key}: {len(column)}" for key, column in columns.items())
        raise HeadgaugeError(f"The columns of {source} are not equally long ({lengths}).")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _numbered(items: Iterable[Any], source: str) -> Table:
    def record(number: int, item: Any) -> Record:
        if not isinstance(item, Mapping):
            raise HeadgaugeError(
                f"Row {number} of {source} is a {type(item).__name__}; make every row a dict."
            )
        return Record(f"row {number} of {source}", {str(k): cell for k, cell in item.items()})

    return Table(source, (record(number, item) for number, item in enumerate(items, 1)))
