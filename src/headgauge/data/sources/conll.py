"""Files with a word on each line, its tags beside it, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from headgauge.data.sources.files import as_utf8
from headgauge.data.sources.table_files import Record
from headgauge.errors import HeadgaugeError

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_LINES_INSPECTED = 50
_BIO_TAG = re.compile(r"O|[BIESLU]-\S+")
_UNIVERSAL = {"tokens": 1, "upos": 3, "xpos": 4}  # CoNLL-U's columns.


def is_conll(path: Path, class_names: Sequence[str]) -> bool:
    """Whether a file of another name, such as train.txt, has a column of tags and no header."""
    with as_utf8(path), path.open(encoding="utf-8-sig") as file:
        lines = [*filter(None, map(_fields, itertools.islice(file, _LINES_INSPECTED)))]
    if len(lines) < 2 or min(map(len, lines)) < 2:
        return False
    columns = [*zip(*lines, strict=False)][1:]
    return any(all(t in class_names or _BIO_TAG.fullmatch(t) for t in tags) for tags in columns)


def conll_records(path: Path) -> Iterator[Record]:
    with as_utf8(path), path.open(encoding="utf-8-sig") as file:
        for has_words, group in itertools.groupby(enumerate(file, 1), lambda x: bool(x[1].strip())):
            lines = [(number, fields) for number, line in group if (fields := _fields(line))]
            if has_words and lines:
                yield _sentence([fields for _, fields in lines], f"line {lines[0][0]} of {path}")


def _fields(line: str) -> list[str]:
    """Nothing for a comment. "#" can be a word too, and then its tags follow it."""
    is_comment = (
        line.startswith("#")
        and "\t" not in line
        and ("=" in line or not line.split()[-1].isupper())
    )
    if is_comment or line.startswith("-DOCSTART-"):
        return []
    return [field.strip() for field in line.strip().split("\t" if "\t" in line else None) if field]


def _sentence(lines: list[list[str]], where: str) -> Record:
    width = len(lines[0])
    if any(len(fields) != width for fields in lines):
        raise HeadgaugeError(f"The sentence at {where} has lines with unequal numbers of columns.")
    numbered = width > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", fields[0]) for fields in lines)
    numbered = numbered and lines[0][0].partition("-")[0] in ("0", "1")
    if numbered and width == 10:
        lines, places = [fields for fields in lines if fields[0].isdigit()], _UNIVERSAL
    elif numbered and len(lines) > 1:
        places = {"tokens": 1, "tags": 2} | {f"column {i + 1}": i for i in range(3, width)}
    else:
        between = zip(("pos_tags", "chunk_tags"), range(1, width - 1), strict=False)
        places = {"tokens": 0, **dict(between), **({"tags": width - 1} if width > 1 else {})}
    return Record(where, {name: [fields[i] for fields in lines] for name, i in places.items()})
