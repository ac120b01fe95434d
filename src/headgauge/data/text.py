"""Cuts running text into windows that are spread evenly over it."""

import codecs
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headgauge.batch import InputSpec
from headgauge.data.dataset import DEFAULT_BATCH_SIZE, DataOptions, Examples, evenly
from headgauge.data.sources.files import as_utf8, read_utf8
from headgauge.data.tokens import encode, from_ids, require_tokenizer, window_length, wrapping
from headgauge.errors import HeadgaugeError
from headgauge.spelling import option

SAMPLE = Path(__file__).with_name("sample.txt")
_MORE_SAMPLE = SAMPLE.with_name("sample-more.txt")
_SAMPLE_TOKENS = 512
_READ_WHOLE_BYTES = 16 << 20
_CHARACTERS_PER_TOKEN = 12  # More than ordinary text needs.
_LONGEST_WORD = 40  # In characters.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # No character of UTF-8 starts with one.


def read_sample(spec: InputSpec, options: DataOptions) -> Examples:
    """Returns windows of the bundled sample of prose."""
    before, after = wrapping(require_tokenizer(spec))
    n_special = len(before) + len(after)
    text_length = options.sample_length or _SAMPLE_TOKENS // DEFAULT_BATCH_SIZE
    length = window_length(spec, options, text_length + n_special)
    n_tokens = options.sample_tokens or _SAMPLE_TOKENS
    n_windows_needed = math.ceil(n_tokens / max(length - n_special, 1))
    count = options.limit or max(n_windows_needed, options.text_windows or DEFAULT_BATCH_SIZE)
    files = [SAMPLE, _MORE_SAMPLE] if options.sample_tokens else [SAMPLE]
    return _window_examples(files, "the bundled sample", length, count, spec, options).noting(
        f"The bundled sample is small, so only large effects stand out; pass {option('data')} "
        "with text like your own."
    )


def read_text(
    files: Sequence[Path], source: str, spec: InputSpec, options: DataOptions
) -> Examples:
    """Returns windows of the text that these files hold, one after another."""
    length = window_length(spec, options)
    examples = _window_examples(files, source, length, window_count(options), spec, options)
    return noting_default_sample(examples, options)


def window_count(options: DataOptions) -> int:
    """Returns how many windows to take from running text."""
    return options.limit or options.text_windows or options.batch_size or DEFAULT_BATCH_SIZE


def noting_default_sample(windows: Examples, options: DataOptions) -> Examples:
    """Adds a note if the user did not say how much to take, and the text may hold more."""
    if not options.limit and windows.size == window_count(options):
        return windows.noting(
            f"This is a default sample of the text; {option('batches')} takes more of it."
        )
    return windows


def _window_examples(
    files: Sequence[Path],
    source: str,
    length: int,
    count: int,
    spec: InputSpec,
    options: DataOptions,
) -> Examples:
    tokenizer = require_tokenizer(spec)
    before, after = wrapping(tokenizer)
    room = length - len(before) - len(after)
    if room < 2:
        raise HeadgaugeError(f"{option('seq_len', length)} leaves no room for two tokens of text.")
    windows = [ids for ids in _spread_windows(files, tokenizer, room, count) if len(ids) > 1]
    examples = [
        from_ids([*before, *ids, *after], spec, seed=options.seed, number=number)
        for number, ids in enumerate(windows)
    ]
    notes = []
    if spec.task.has_decoder:
        notes.append("The decoder predicts each window's second half from its first.")
    return Examples.of(examples, source, *notes)


def _spread_windows(
    files: Sequence[Path], tokenizer: Any, length: int, count: int
) -> list[list[int]]:
    """Returns at most `count` runs of at most `length` token ids, which do not overlap."""
    n_characters = length * _CHARACTERS_PER_TOKEN
    sizes = [file.stat().st_size for file in files]
    if sum(sizes) > max(_READ_WHOLE_BYTES, count * n_characters):
        starts = evenly(sum(sizes), count)
        pieces = [_read_at(files, sizes, start, n_characters) for start in starts]
    else:
        text = "\n\n".join(read_utf8(file).strip() for file in files).strip()
        if len(text) < count * n_characters:  # The windows may touch, so cut them from the tokens.
            ids = encode(tokenizer, text)
            chosen = evenly(max(len(ids) // length, 1), count)
            return [ids[i * length : (i + 1) * length] for i in chosen]
        pieces = [text[start : start + n_characters] for start in evenly(len(text), count)]
    # Every piece but the first starts anywhere, so its first word may be broken.
    pieces[1:] = [_from_first_space(piece) for piece in pieces[1:]]
    return [encode(tokenizer, piece)[:length] for piece in pieces]


def _from_first_space(piece: str) -> str:
    space = piece.find(" ", 0, _LONGEST_WORD)
    return piece if space < 0 else piece[space:]


def _read_at(files: Sequence[Path], sizes: Sequence[int], start: int, n_bytes: int) -> str:
    """Returns about `n_bytes` of text from `start` on, counted through one file after another."""
    pieces = []
    for path, size in zip(files, sizes, strict=True):
        if start < size and n_bytes > 0:
            with path.open("rb") as file, as_utf8(path):
                file.seek(start)
                raw = file.read(n_bytes).lstrip(_CONTINUATION_BYTES)
                # An incremental decoder holds back a last character that is cut off.
                pieces.append(codecs.getincrementaldecoder("utf-8-sig")().decode(raw))
            n_bytes -= size - start
        start = max(start - size, 0)
    return "\n\n".join(pieces).replace("\r\n", "\n")
