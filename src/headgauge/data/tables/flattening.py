"""Flattens the records that well-known data sets nest or spread out, to one for each example.

Every function leaves a record of another shape as it is.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headgauge.data.sources.records import RawRecord, is_blank, is_chat, native, plain_name
from headgauge.data.tables import names
from headgauge.data.tables.cells import as_list, as_number

Cells = Mapping[str, Any]
# For each of SQuAD's lists: what one item is called, and a key that every item has.
_SQUAD_LISTS = {"paragraphs": ("paragraph", "qas"), "qas": ("question", "question")}
_SIDES_OF_A_TRIPLET = (("positive", "negative"), ("pos", "neg"), ("positives", "negatives"))


def unnest_questions(record: RawRecord) -> Iterator[RawRecord]:
    """Yields a record for each question, which SQuAD keeps in paragraphs, and those in articles."""
    for column, (item_name, item_key) in _SQUAD_LISTS.items():
        items = record.cells.get(column)
        if not isinstance(items, list):
            continue
        if all(isinstance(item, Mapping) and item_key in item for item in items):
            outer = _without(record.cells, column)
            for number, item in enumerate(items, 1):
                where = f"{item_name} {number} of {record.where}"
                yield from unnest_questions(RawRecord(where, outer | dict(item)))
            return
    yield record


def split_passages(cells: Cells) -> list[Cells]:
    """Returns a row for each passage of a query, as MS MARCO or a triplet has them."""
    passages = cells.get("passages")
    if isinstance(passages, Mapping) and {"passage_text", "is_selected"} <= passages.keys():
        query = _without(cells, "passages")
        judged = zip(passages["passage_text"], passages["is_selected"], strict=False)
        return [query | {"passage_text": text, "is_selected": label} for text, label in judged]
    sides = next((pair for pair in _SIDES_OF_A_TRIPLET if cells.keys() >= set(pair)), None)
    if not sides or _has_label(cells):
        return [cells]
    query = _without(cells, *sides)
    rows: list[Cells] = []
    for column, label in zip(sides, (1, 0), strict=True):
        cell = cells[column]
        texts = [cell] if isinstance(cell, str) else as_list(cell)
        rows += [query | {"passage": text, "label": label} for text in texts or []]
    return rows


def join_class_columns(cells: Cells, class_names: Sequence[str]) -> Cells:
    """Joins a column for each of the model's classes into one list of labels."""
    by_plain_name = {plain_name(column): column for column in cells}
    columns = [by_plain_name.get(plain_name(name), "") for name in class_names]
    if len(columns) < 2 or not all(columns) or _has_label(cells):
        return cells
    values = [cells[column] for column in columns]
    is_unlabelled = any(is_blank(value) or as_number(value) == -1 for value in values)
    return _without(cells, *columns) | {"labels": None if is_unlabelled else values}


def split_languages(cells: Cells) -> Cells:
    """Makes a column of each language in `translation: {en, ro}`. The user says which is which."""
    languages = cells.get("translation")
    if not isinstance(languages, Mapping):
        return cells
    return _without(cells, "translation") | dict(languages)


def join_chat(cells: Cells) -> Cells:
    """Joins a prompt and a completion that are both lists of messages into one chat."""
    prompt = native(cells.get("prompt"))
    completion = native(cells.get("completion"))
    if "messages" in cells or not is_chat(prompt) or not is_chat(completion):
        return cells
    return _without(cells, "prompt", "completion") | {"messages": [*prompt, *completion]}


def split_minimal_pair(cells: Cells) -> Cells:
    """Splits two sentences of BLiMP where they part.

    Copies of BLiMP keep the flag that two sentences part at the deciding word, but not where.
    """
    is_flagged = cells.get("one_prefix_method") in (True, "True", "true", "TRUE")
    if not is_flagged or "one_prefix_prefix" in cells:
        return cells
    good = cells.get("sentence_good")
    bad = cells.get("sentence_bad")
    if not isinstance(good, str) or not isinstance(bad, str):
        return cells
    shared_words = os.path.commonprefix([good, bad]).rpartition(" ")[0]
    return {
        **cells,
        "one_prefix_prefix": shared_words,
        "one_prefix_word_good": good[len(shared_words) :],
        "one_prefix_word_bad": bad[len(shared_words) :],
    }


def _without(cells: Cells, *columns: str) -> dict[str, Any]:
    return {column: cell for column, cell in cells.items() if column not in columns}


def _has_label(cells: Cells) -> bool:
    return any(plain_name(column) in names.LABEL for column in cells)
