"""Tokenises the rows of a table one by one, and counts those that are cut or skipped."""

from collections.abc import Callable
from typing import Any, NamedTuple

from headgauge.batch import MAIN, Example, InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.options import DataOptions
from headgauge.data.tables.rows import Row, Skipped
from headgauge.data.tables.typed import TypedTable, count_notes
from headgauge.data.tokens import row_length


class Tokenised(NamedTuple):
    """Holds a row's example, and whether the row had to be cut to `row_length` tokens."""

    example: Example
    was_cut: bool
    remark: str = ""  # What else a user should hear. It completes "The row was".


# It may raise `Skipped`.
RowTokeniser = Callable[[Row, InputSpec, DataOptions], Tokenised]


def within(
    length: int, tokenizer: Any, *texts: Any, truncation: bool | str = True, **settings: Any
) -> tuple[Any, bool]:
    """Returns the tokenizer's encoding in at most `length` tokens, and whether it had to cut."""
    encoded = tokenizer(*texts, verbose=False, **settings)
    if len(encoded["input_ids"]) <= length:
        return encoded, False
    return tokenizer(*texts, truncation=truncation, max_length=length, **settings), True


def tokenise_table(
    tokenise: RowTokeniser, table: TypedTable, spec: InputSpec, options: DataOptions
) -> Examples:
    """Returns an example for each row that gives one."""
    usable, notes = tokenise_rows(tokenise, table, spec, options)
    return Examples.of([example for _, example in usable], table.source, *notes)


def tokenise_rows(
    tokenise: RowTokeniser, table: TypedTable, spec: InputSpec, options: DataOptions
) -> tuple[list[tuple[Row, Example]], list[str]]:
    """Returns each row that gives an example beside that example, and notes that count the rest."""
    length = row_length(spec, options)
    row_counts = table.row_counts.copy()
    usable = []
    for row in table.rows:
        try:
            example, was_cut, remark = tokenise(row, spec, options)
        except Skipped as reason:
            row_counts[f"skipped {reason}"] += 1
            continue
        if was_cut:
            row_counts[f"cut to {length} tokens"] += 1
        if remark:
            row_counts[remark] += 1
        if example.masks[MAIN].any():
            usable.append((row, example))
        else:
            row_counts["skipped with no token to score"] += 1
    return usable, count_notes(row_counts)
