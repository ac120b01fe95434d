"""Reads CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from headgauge.data.sources.files import utf8_lines
from headgauge.data.sources.records import RawRecord, RawTable
from headgauge.errors import HeadgaugeError

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_LINES_INSPECTED = 50
_BIO_TAG = re.compile(r"O|[BIESLU]-\S+")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_CONLLU_WIDTH = 10
_CONLLU_COLUMNS = {"tokens": 1, "upos": 3, "xpos": 4}


def looks_like_conll(path: Path, class_names: Sequence[str]) -> bool:
    """Tells whether a file of another name, such as train.txt, has tags and no header."""
    top = itertools.islice(utf8_lines(path), _LINES_INSPECTED)
    lines = [fields for fields in map(_split_line, top) if fields]
    if len(lines) < 2:
        return False
    for column in range(1, min(len(fields) for fields in lines)):
        tags = [fields[column] for fields in lines]
        if all(tag in class_names or _BIO_TAG.fullmatch(tag) for tag in tags):
            return True
    return False


def conll_table(path: Path) -> RawTable:
    """Returns a table with a record for each sentence, and a list in each cell."""
    return RawTable(source=str(path), records=_sentences(path))


def _sentences(path: Path) -> Iterator[RawRecord]:
    sentence: list[list[str]] = []
    where = ""
    # The empty line that is added ends the last sentence.
    for number, line in enumerate(itertools.chain(utf8_lines(path), [""]), 1):
        fields = _split_line(line)
        if fields:
            if not sentence:
                where = f"line {number} of {path}"
            sentence.append(fields)
        elif sentence and not line.strip():
            yield _sentence_record(sentence, where)
            sentence = []


def _split_line(line: str) -> list[str]:
    """Returns the fields of a line, and none for a comment or the start of a document."""
    if _is_comment(line) or line.startswith("-DOCSTART-"):
        return []
    separator = "\t" if "\t" in line else None
    return [field.strip() for field in line.strip().split(separator) if field]


def _is_comment(line: str) -> bool:
    """Tells a comment from the word "#", which is followed by its tags."""
    if not line.startswith("#") or "\t" in line:
        return False
    return "=" in line or not line.split()[-1].isupper()


def _sentence_record(lines: list[list[str]], where: str) -> RawRecord:
    width = len(lines[0])
    if any(len(fields) != width for fields in lines):
        raise HeadgaugeError(f"The sentence at {where} has lines with unequal numbers of columns.")
    is_numbered = width > 2 and _starts_with_word_numbers(lines)
    if is_numbered and width == _CONLLU_WIDTH:
        # Numbers such as 1-2 and 1.1 mark contractions and elided words, which are not tagged.
        lines = [fields for fields in lines if fields[0].isdigit()]
        columns = _CONLLU_COLUMNS
    elif is_numbered and len(lines) > 1:
        columns = {"tokens": 1, "tags": 2} | {f"column {i + 1}": i for i in range(3, width)}
    else:  # As in CoNLL-2003, the word comes first and its main tag last.
        columns = {"tokens": 0}
        columns.update(zip(("pos_tags", "chunk_tags"), range(1, width - 1), strict=False))
        if width > 1:
            columns["tags"] = width - 1
    return RawRecord(where, {name: [fields[i] for fields in lines] for name, i in columns.items()})


def _starts_with_word_numbers(lines: list[list[str]]) -> bool:
    numbers = [fields[0] for fields in lines]
    first_number = numbers[0].partition("-")[0]
    return first_number in ("0", "1") and all(_WORD_NUMBER.fullmatch(n) for n in numbers)
