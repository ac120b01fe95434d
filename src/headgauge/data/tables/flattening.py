"""Records that well-known files nest or spread out, as one flat record for each example."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from headgauge.batch import InputSpec
from headgauge.data.sources.table_files import Record, plain_name
from headgauge.data.tables import cells, names
from headgauge.tasks import Targets


def flattened(records: Iterator[Record], spec: InputSpec) -> Iterator[Record]:
    for record in records:
        if inner := next((k for k in ("paragraphs", "qas") if _nests(record.cells, k)), None):
            yield from flattened(_unnested(record, inner), spec)
        elif spec.task.targets is Targets.YES_OR_NO and spec.n_classes == 1:
            yield from (Record(record.where, row) for row in _judged_passages(record.cells))
        elif spec.task.targets is Targets.YES_OR_NO:
            yield Record(record.where, _class_columns(record.cells, spec))
        elif spec.task.predicts_tokens:
            yield Record(record.where, _minimal_pair(_split_chat(_languages(record.cells))))
        else:
            yield record


def _nests(row: Mapping[str, Any], key: str) -> bool:
    inner = row.get(key)
    wanted = "qas" if key == "paragraphs" else "question"
    return isinstance(inner, list) and all(isinstance(x, Mapping) and wanted in x for x in inner)


def _unnested(record: Record, key: str) -> Iterator[Record]:
    """SQuAD keeps questions inside paragraphs, and those inside articles."""
    outer = _without(record.cells, key)
    what = "question" if key == "qas" else "paragraph"
    for number, inner in enumerate(record.cells[key], 1):
        yield Record(f"{what} {number} of {record.where}", outer | dict(inner))


def _without(row: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {name: cell for name, cell in row.items() if name not in keys}


def _judged_passages(row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A query with several passages, as MS MARCO or a triplet has it, gives a row for each."""
    inner = row.get("passages")
    if isinstance(inner, Mapping) and {"passage_text", "is_selected"} <= inner.keys():
        judged = zip(inner["passage_text"], inner["is_selected"], strict=False)
        rest = _without(row, "passages")
        return [rest | {"passage_text": text, "is_selected": y} for text, y in judged]
    if not {"positive", "negative"} <= row.keys() or {*map(plain_name, row)} & {*names.LABEL}:
        return [row]
    rest = _without(row, "positive", "negative")
    return [
        rest | {"passage": text, "label": label}
        for label, cell in ((1, row["positive"]), (0, row["negative"]))
        for text in ([cell] if isinstance(cell, str) else cells.listed(cell) or [])
    ]


def _languages(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """`translation: {en, ro}` becomes a column for each language. The user says which is which."""
    inner = row.get("translation")
    return _without(row, "translation") | dict(inner) if isinstance(inner, Mapping) else row


def _class_columns(row: Mapping[str, Any], spec: InputSpec) -> Mapping[str, Any]:
    """A column for each of the model's classes becomes one list of labels."""
    plain = {plain_name(name): name for name in row}
    classes = [plain.get(plain_name(name), "") for name in spec.class_names or ()]
    if len(classes) < 2 or not all(classes) or plain.keys() & names.LABEL:
        return row
    values = [row[name] for name in classes]
    absent = any(cells.is_blank(value) or cells.number(value) == -1 for value in values)
    return _without(row, *classes) | {"labels": None if absent else values}


def _split_chat(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A prompt and a completion that are both lists of messages make one chat."""
    halves = [cells.native(row.get(name)) for name in ("prompt", "completion")]
    if "messages" in row or not all(
        isinstance(half, list) and half and all(map(cells.is_message, half)) for half in halves
    ):
        return row
    return _without(row, "prompt", "completion") | {"messages": [*halves[0], *halves[1]]}


def _minimal_pair(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """BLiMP's copies keep the flag that two sentences part at the deciding word, but not where."""
    good, bad = row.get("sentence_good"), row.get("sentence_bad")
    flagged = row.get("one_prefix_method") in (True, "True", "true", "TRUE")
    if "one_prefix_prefix" in row or not (
        flagged and isinstance(good, str) and isinstance(bad, str)
    ):
        return row
    shared = os.path.commonprefix([good, bad]).rpartition(" ")[0]
    return {
        **row,
        "one_prefix_prefix": shared,
        "one_prefix_word_good": good[len(shared) :],
        "one_prefix_word_bad": bad[len(shared) :],
    }
