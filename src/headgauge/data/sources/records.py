"""Defines the raw records that every source of a table yields, and what their cells can hold."""

import itertools
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from headgauge.errors import HeadgaugeError, short_list

Item = TypeVar("Item")

# The keys under which data holds what a model takes, so that nothing has to be tokenised.
READY_INPUTS = {"input_ids", "pixel_values", "features", "input_features", "input_values"}


@dataclass(frozen=True)
class RawRecord:
    """Holds one row's cells as their source has them, under the source's own column names."""

    where: str  # Such as "line 3 of a.csv".
    cells: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class RawTable:
    """Holds the records of a source, and what else the source says about them."""

    source: str
    records: Iterator[RawRecord]  # They are read once.
    is_stream: bool = False  # Whether the records may go on for ever, or for hours.
    is_all_text: bool = False  # Whether the format has no lists or numbers, and spells them.
    notes: tuple[str, ...] = ()
    # The names that a column's numbers stand for, where the source declares them.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    file_folder: Path | None = None  # Where the table's own file lies.
    media_folder: Path | None = None  # The folder of pictures or recordings that it lists.
    is_audio: bool = False  # Whether that folder holds recordings.


@dataclass(frozen=True, kw_only=True)
class ColumnHints:
    """Holds the plain names of columns by which a source recognises its own layout."""

    known: Set[str]  # A line or a dict with these names is a header.
    words: Set[str]  # A list of words in one of these is one cell, and not a whole column.

    def count_known(self, names: Iterable[str]) -> int:
        return len(self.known & {plain_name(name) for name in names})


def plain_name(column: str) -> str:
    """Returns a column's name without the case and spacing that do not tell it from another."""
    return re.sub(r"[\s_\-\ufeff]+", "", column).lower()


def native(cell: Any) -> Any:
    """Turns arrays, tensors and their scalars into Python's lists and numbers."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def is_blank(cell: object) -> bool:
    """Tells whether a cell holds None, NaN or nothing but white space."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, numbers.Real) and cell != cell)


def is_message(item: object) -> bool:
    """Tells whether an item is one turn of a chat, in OpenAI's or ShareGPT's spelling."""
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def is_chat(cell: object) -> bool:
    """Tells whether a cell is a list of messages."""
    return isinstance(cell, list | tuple) and len(cell) > 0 and all(map(is_message, cell))


def peek(items: Iterable[Item], count: int) -> tuple[list[Item], Iterator[Item]]:
    """Returns the first `count` items, and an iterator that still yields every item."""
    rest = iter(items)
    first = list(itertools.islice(rest, count))
    return first, itertools.chain(first, rest)


def numbered_table(rows: Iterable[Any], source: str) -> RawTable:
    """Returns a table of dicts, whose records are called "row 1", "row 2" and so on."""

    def records() -> Iterator[RawRecord]:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise HeadgaugeError(
                    f"Row {number} of {source} is a {type(row).__name__}; make every row a dict."
                )
            cells = {str(column): cell for column, cell in row.items()}
            yield RawRecord(f"row {number} of {source}", cells)

    return RawTable(source=source, records=records())


def rows_of_dict(
    item: Mapping[str, Any], source: str, hints: ColumnHints
) -> Iterable[Mapping[str, Any]]:
    """Returns the rows of a dict of columns, such as `dataset[:3]`, or the dict as one row."""
    columns = {name: native(cell) for name, cell in item.items()}
    if not columns or not all(isinstance(column, list | tuple) for column in columns.values()):
        return [item]
    if any(_is_one_cell(name, column, hints) for name, column in columns.items()):
        return [item]
    if len({len(column) for column in columns.values()}) > 1:
        lengths = short_list(f"{name}: {len(column)}" for name, column in columns.items())
        raise HeadgaugeError(
            f"The columns of {source} are not equally long ({lengths}); give each a cell for "
            "every row."
        )
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _is_one_cell(name: str, items: Sequence[Any], hints: ColumnHints) -> bool:
    """Tells whether a list holds the turns of one chat or the words of one sentence."""
    if items and is_message(items[0]):
        return True
    if plain_name(str(name)) not in hints.words:
        return False
    return all(isinstance(item, str) and " " not in item for item in items)
