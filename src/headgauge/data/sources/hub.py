"""Data sets of the `datasets` library, which is imported only to open an `hf:` name."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from headgauge.errors import HeadgaugeError, cause, some

_USUAL_SPLITS = ("validation", "valid", "val", "dev", "test", "train")
_ROW_SLICE = re.compile(r"([\w.-]*)(?:\[(\d*):(\d*)\])?")


def usual_split(splits: Iterable[Any]) -> tuple[Any, tuple[str, ...]]:
    """The split to use, and a note if there was a choice."""
    names = list(splits)
    chosen = next((name for name in _USUAL_SPLITS if name in names), names[0])
    note = f"Of the splits {some(names)}, {chosen} is used."
    return chosen, (note,) if len(names) > 1 else ()


def declared_classes(features: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """The names of each `ClassLabel` column, from the library's objects or their stored JSON."""

    def names(feature: Any) -> Any:
        if isinstance(feature, list):
            return names(feature[0]) if feature else None
        fields = feature if isinstance(feature, Mapping) else getattr(feature, "__dict__", {})
        return names(fields["feature"]) if "feature" in fields else fields.get("names")

    found = {column: names(feature) for column, feature in (features or {}).items()}
    # A ClassLabel that was given only a count calls its classes "0", "1" and so on.
    return {
        column: [*map(str, classes)]
        for column, classes in found.items()
        if isinstance(classes, list) and classes != [*map(str, range(len(classes)))]
    }


def unformatted(data: Any) -> Any:
    """Without a format such as "torch", which hides pictures. A user's own transform stays."""
    if not hasattr(data, "with_format"):
        return data
    if not (formatting := getattr(data, "format", None)):
        return data.with_format(None)
    if formatting["type"] in (None, "custom"):
        return data
    keeps_all = formatting["output_all_columns"]
    return data.with_format(None, columns=None if keeps_all else formatting["columns"])


def open_hub(name: str) -> tuple[Iterator[Any], Mapping[str, Any] | None, tuple[str, ...]]:
    """The rows, features and notes of `hf:NAME[:CONFIG][@SPLIT]`, streamed where it can be."""
    try:
        import datasets
    except ImportError as error:
        raise HeadgaugeError("hf: data needs the extra headgauge[datasets].") from error
    location, _, split = name.removeprefix("hf:").partition("@")
    path, _, configuration = location.partition(":")
    notes: tuple[str, ...] = ()
    with _reading(name):
        if not (sliced := _ROW_SLICE.fullmatch(split)):  # Such as train[:5%], which needs the size.
            data = datasets.load_dataset(path, configuration or None, split=split)
            return _guarded(data, name), data.features, notes
        splits = datasets.load_dataset(path, configuration or None, streaming=True)
    split, start, stop = sliced.groups()
    if not split:
        split, notes = usual_split(splits)
    if split not in splits:
        raise HeadgaugeError(f"{name} has no split {split!r} (found: {some(splits)}).")
    rows = _guarded(splits[split], name)
    rows = itertools.islice(rows, int(start or 0), int(stop) if stop else None)
    return rows, splits[split].features, notes


def _guarded(rows: Iterable[Any], name: str) -> Iterator[Any]:
    with _reading(name):
        yield from rows


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its file systems, formats and decoders share no base error.
        raise HeadgaugeError(
            f"Cannot read {name} ({type(error).__name__}: {cause(error)})."
        ) from error
