"""Reads CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from headgauge.data.sources.files import utf8_lines
from headgauge.data.sources.records import RawRecord, RawTable
from headgauge.errors import HeadgaugeError

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_LINES_INSPECTED = 50
_BIO_TAG = re.compile(r"O|[BIESLU]-\S+")
_CONTRACTED_OR_ELIDED = re.compile(r"\d+[-.]\d+")  # The number of a line that is not tagged.
_CONLLU_WIDTH = 10
_CONLLU_COLUMNS = {"tokens": 1, "upos": 3, "xpos": 4}


def looks_like_conll(path: Path, class_names: Sequence[str]) -> bool:
    """Tells whether a file of another name, such as train.txt, has tags and no header."""
    top = itertools.islice(utf8_lines(path), _LINES_INSPECTED)
    lines = [fields for fields in map(_split_line, top) if fields and not _has_hash(fields)]
    if len(lines) < 2:
        return False
    for column in range(1, min(len(fields) for fields in lines)):
        tags = [fields[column] for fields in lines]
        if all(tag in class_names or _BIO_TAG.fullmatch(tag) for tag in tags):
            return True
    return False


def conll_table(path: Path) -> RawTable:
    """Returns a table with a record for each sentence, and a list in each cell."""
    return RawTable(source=str(path), records=_sentences(path, _Layout.of(path)))


@dataclass(frozen=True)
class _Layout:
    """Says what the columns of a whole file hold."""

    width: int
    is_numbered: bool  # Whether each line starts with its word's number in the sentence.
    last_fields: set[str]

    @staticmethod
    def of(path: Path) -> "_Layout":
        """Reads it off the lines that cannot be comments."""
        width = 0
        is_numbered = True
        last_fields: set[str] = set()
        for _, block in _blocks(path):
            lines = [fields for fields in block if not _has_hash(fields)]
            if lines:
                width = width or len(lines[0])
                is_numbered = is_numbered and _counts_words([fields[0] for fields in lines])
                last_fields.update(fields[-1] for fields in lines)
        return _Layout(width, is_numbered and width > 2, last_fields)

    @property
    def columns(self) -> dict[str, int]:
        if self.is_numbered and self.width == _CONLLU_WIDTH:
            return _CONLLU_COLUMNS
        if self.is_numbered:
            return {"tokens": 1, "tags": 2} | {f"column {i + 1}": i for i in range(3, self.width)}
        columns = {"tokens": 0}  # As in CoNLL-2003, the word comes first and its main tag last.
        columns.update(zip(("pos_tags", "chunk_tags"), range(1, self.width - 1), strict=False))
        return columns | ({"tags": self.width - 1} if self.width > 1 else {})

    def is_word(self, fields: list[str], *, opens_sentence: bool) -> bool:
        """Tells a word from a comment, which stands before a sentence and starts with "#" too."""
        if self.is_numbered:
            return not _has_hash(fields) and not _CONTRACTED_OR_ELIDED.fullmatch(fields[0])
        if not _has_hash(fields):
            return True
        if len(fields) != self.width:
            return False
        is_tagged = fields[-1] in self.last_fields or _BIO_TAG.fullmatch(fields[-1]) is not None
        return is_tagged or not opens_sentence or (fields[0] != "#" and "=" not in fields)


def _sentences(path: Path, layout: _Layout) -> Iterator[RawRecord]:
    columns = layout.columns
    for first_line, block in _blocks(path):
        where = f"line {first_line} of {path}"
        words: list[list[str]] = []
        for fields in block:
            if layout.is_word(fields, opens_sentence=not words):
                words.append(fields)
        if any(len(fields) != layout.width for fields in words):
            raise HeadgaugeError(
                f"The sentence at {where} has a line without the {layout.width} columns with which "
                "the file starts."
            )
        if words:
            yield RawRecord(where, {name: [w[i] for w in words] for name, i in columns.items()})


def _blocks(path: Path) -> Iterator[tuple[int, list[list[str]]]]:
    """Yields the number of its first line and the fields of each line, for each run of lines."""
    numbered_lines = enumerate(map(_split_line, utf8_lines(path)), 1)
    for is_filled, block in itertools.groupby(numbered_lines, key=lambda line: bool(line[1])):
        if is_filled:
            numbers, lines = zip(*block, strict=True)
            yield numbers[0], list(lines)


def _split_line(line: str) -> list[str]:
    """Returns the fields of a line, and none for the start of a document."""
    if line.startswith("-DOCSTART-"):
        return []
    separator = "\t" if "\t" in line.strip() else None
    return [field.strip() for field in line.strip().split(separator) if field]


def _has_hash(fields: list[str]) -> bool:
    return fields[0].startswith("#")


def _counts_words(fields: list[str]) -> bool:
    """Tells whether the first fields of a sentence's lines count up from 0 or from 1."""
    numbers = [field for field in fields if not _CONTRACTED_OR_ELIDED.fullmatch(field)]
    return any(numbers == [str(start + i) for i in range(len(numbers))] for start in (0, 1))
