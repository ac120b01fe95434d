"""Reads data sets of the `datasets` library, which is imported only to open an `hf:` name."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from headgauge.data.sources.records import RawTable, numbered_table
from headgauge.errors import HeadgaugeError, first_line, short_list

_USUAL_SPLITS = ("validation", "valid", "val", "dev", "test", "train")
_SPLIT_AND_ROWS = re.compile(r"([\w.-]*)(?:\[(\d*):(\d*)\])?")


def is_data_set(data: Any) -> bool:
    return hasattr(data, "column_names") and hasattr(data, "features")


def data_set_table(data: Any) -> RawTable:
    """Returns the table of a `Dataset` or an `IterableDataset`."""
    table = numbered_table(_unformatted(data), "the data set")
    is_stream = not isinstance(data, Sized)
    return replace(table, is_stream=is_stream, class_names=declared_classes(data.features))


def hub_table(name: str) -> RawTable:
    """Returns the table of `hf:NAME[:CONFIG][@SPLIT]`, which is streamed where it can be."""
    try:
        import datasets
    except ImportError as error:
        raise HeadgaugeError("hf: data needs the extra headgauge[datasets].") from error
    location, _, split = name.removeprefix("hf:").partition("@")
    path, _, configuration = location.partition(":")
    streamable = _SPLIT_AND_ROWS.fullmatch(split)
    if not streamable:  # Such as train[:5%], which needs the size.
        with _explaining_failures(name):
            data = datasets.load_dataset(path, configuration or None, split=split)
        table = numbered_table(_hub_rows(data, name), name)
        return replace(table, class_names=declared_classes(data.features))

    with _explaining_failures(name):
        splits = datasets.load_dataset(path, configuration or None, streaming=True)
    split, start, stop = streamable.groups()
    notes: tuple[str, ...] = ()
    if not split:
        split, notes = usual_split(splits)
    if split not in splits:
        raise HeadgaugeError(f"{name} has no split {split!r} (found: {short_list(splits)}).")
    data = splits[split]
    rows = itertools.islice(_hub_rows(data, name), int(start or 0), int(stop) if stop else None)
    table = numbered_table(rows, name)
    class_names = declared_classes(data.features)
    return replace(table, is_stream=not stop, notes=notes, class_names=class_names)


def usual_split(splits: Iterable[Any]) -> tuple[Any, tuple[str, ...]]:
    """Returns the split to use, and a note if there was a choice."""
    names = list(splits)
    usual = [name for name in _USUAL_SPLITS if name in names]
    split = usual[0] if usual else names[0]
    if len(names) == 1:
        return split, ()
    return split, (f"Of the splits {short_list(names)}, {split} is used.",)


def declared_classes(features: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """Returns the names of each `ClassLabel` column, from the library's objects or their JSON."""
    declared: dict[str, Sequence[str]] = {}
    for column, feature in (features or {}).items():
        names = _class_names(feature)
        if not isinstance(names, list):
            continue
        # A ClassLabel that was given only a count calls its classes "0", "1" and so on.
        if names != [str(number) for number in range(len(names))]:
            declared[column] = [str(name) for name in names]
    return declared


def _class_names(feature: Any) -> Any:
    """Returns the names of a `ClassLabel`, or of a list of them, and None for other features."""
    if isinstance(feature, list):
        return _class_names(feature[0]) if feature else None
    fields = feature if isinstance(feature, Mapping) else getattr(feature, "__dict__", {})
    return _class_names(fields["feature"]) if "feature" in fields else fields.get("names")


def _unformatted(data: Any) -> Any:
    """Takes off a format such as "torch", which hides pictures. A user's own transform stays."""
    if not hasattr(data, "with_format"):
        return data
    formatting = getattr(data, "format", None)
    if not formatting:
        return data.with_format(None)
    if formatting["type"] in (None, "custom"):
        return data
    columns = None if formatting["output_all_columns"] else formatting["columns"]
    return data.with_format(None, columns=columns)


def _hub_rows(rows: Iterable[Any], name: str) -> Iterator[Any]:
    with _explaining_failures(name):
        yield from rows


@contextmanager
def _explaining_failures(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its file systems, formats and decoders share no base error.
        raise HeadgaugeError(
            f"Cannot read {name} ({type(error).__name__}: {first_line(error)})."
        ) from error
