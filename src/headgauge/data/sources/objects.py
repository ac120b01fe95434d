"""Reads data frames, and iterables of strings, pictures or dicts, as tables."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from PIL import Image

from headgauge.data.sources.records import (
    READY_INPUTS,
    ColumnHints,
    RawTable,
    is_blank,
    is_chat,
    numbered_table,
    rows_of_dict,
)
from headgauge.errors import HeadgaugeError

TEXT_DTYPE_KINDS = "OUT"  # NumPy's letters for arrays of objects and of its two kinds of string.


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "to_dict")


def frame_table(frame: Any) -> RawTable:
    """Returns the table of a pandas or Polars data frame."""
    if hasattr(frame, "to_dicts"):  # Polars.
        return numbered_table(frame.to_dicts(), "the table")
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise HeadgaugeError(f"The table has two columns named {repeated!r}; rename one.")
    # One missing value makes pandas hold whole numbers as floats, and 53 is not spelled "53.0".
    columns_with_gaps = frame.columns[frame.isna().any()]
    if len(columns_with_gaps):
        frame = frame.astype(frame[columns_with_gaps].convert_dtypes().dtypes.to_dict())
    gaps_as_none = frame.astype(object).where(frame.notna(), None)
    tuples = gaps_as_none.itertuples(index=False, name=None)
    rows = (dict(zip(frame.columns, cells, strict=True)) for cells in tuples)
    return numbered_table(rows, "the table")


def is_raw(item: Any) -> bool:
    """Tells whether an item is text, a picture or a record of those, and not a ready batch."""
    if isinstance(item, Mapping):
        if READY_INPUTS & item.keys():
            return False
        return any(_may_hold_text(cell) for key, cell in item.items() if key != "masks")
    if isinstance(item, list | tuple) and item:
        return isinstance(item[0], str | Image.Image) or is_chat(item)
    return isinstance(item, str | Image.Image) or is_blank(item)


def _may_hold_text(cell: Any) -> bool:
    if isinstance(cell, str | list | tuple | Mapping | Image.Image):
        return True
    dtype = getattr(cell, "dtype", None)
    return getattr(dtype, "kind", "f") in TEXT_DTYPE_KINDS


def item_table(items: Iterable[Any], hints: ColumnHints, *, may_be_batched: bool) -> RawTable:
    """Returns a table of strings, pictures, chats or dicts.

    If `may_be_batched`, a dict may hold a list for each column, as a `DataLoader` yields it.
    """

    def rows() -> Iterator[Mapping[str, Any]]:
        for item in items:
            if isinstance(item, Mapping) and may_be_batched:
                yield from rows_of_dict(item, "the data", hints)
            elif isinstance(item, Mapping):
                yield item
            elif isinstance(item, Image.Image):
                yield {"image": item}
            elif is_chat(item):
                yield {"messages": item}
            elif isinstance(item, list | tuple) and "text" not in hints.words:
                raise HeadgaugeError(
                    f"The data holds a {type(item).__name__} of {len(item)} items, which could be "
                    "texts, a pair or a text and its label; make each row a dict, with keys such "
                    "as text, text_pair and label."
                )
            else:
                yield {"text": item}

    return numbered_table(rows(), "the list")
