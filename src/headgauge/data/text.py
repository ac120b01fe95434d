"""Running text, cut into windows that are spread evenly over it."""

import codecs
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headgauge.batch import InputSpec
from headgauge.data.dataset import DEFAULT_BATCH_SIZE, DataOptions, Examples, evenly
from headgauge.data.sources.files import as_utf8
from headgauge.data.tokens import encode, from_ids, require_tokenizer, window_length, wrapping
from headgauge.errors import HeadgaugeError
from headgauge.spelling import option

SAMPLE = Path(__file__).with_name("sample.txt")
_MORE = SAMPLE.with_name("sample-more.txt")
_SAMPLE_TOKENS = 512
_READ_WHOLE_BYTES = 16 << 20
_CHARACTERS_PER_TOKEN = 12  # More than ordinary text needs.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def read_sample(spec: InputSpec, options: DataOptions) -> Examples:
    wrapped = sum(map(len, wrapping(require_tokenizer(spec))))
    own_length = options.sample_length or _SAMPLE_TOKENS // DEFAULT_BATCH_SIZE
    length = window_length(spec, options, own_length + wrapped)
    enough = math.ceil((options.sample_tokens or _SAMPLE_TOKENS) / max(length - wrapped, 1))
    enough = max(enough, options.text_windows or DEFAULT_BATCH_SIZE)
    files = [SAMPLE, _MORE] if options.sample_tokens else [SAMPLE]
    windows = _windows(files, "the bundled sample", length, options.limit or enough, spec, options)
    return windows.noting(
        f"The bundled sample is small, so only large effects stand out; pass {option('data')} "
        "with text like your own."
    )


def read_text(
    files: Sequence[Path], source: str, spec: InputSpec, options: DataOptions
) -> Examples:
    length, count = window_length(spec, options), window_count(options)
    return noting_default(_windows(files, source, length, count, spec, options), options)


def window_count(options: DataOptions) -> int:
    return options.limit or options.text_windows or options.batch_size or DEFAULT_BATCH_SIZE


def noting_default(windows: Examples, options: DataOptions) -> Examples:
    if not options.limit and windows.size == window_count(options):
        return windows.noting(
            f"This is a default sample of the text; {option('batches')} takes more of it."
        )
    return windows


def _windows(
    files: Sequence[Path], source: str, length: int, count: int, spec: InputSpec, opts: DataOptions
) -> Examples:
    tokenizer = require_tokenizer(spec)
    before, after = wrapping(tokenizer)
    room = length - len(before) - len(after)
    if room < 2:
        raise HeadgaugeError(f"{option('seq_len', length)} leaves no room for two tokens of text.")
    windows = _spread(files, tokenizer, room, count)
    examples = [
        from_ids([*before, *window, *after], spec, seed=opts.seed, number=number)
        for number, window in enumerate(window for window in windows if len(window) > 1)
    ]
    notes = []
    if spec.task.has_decoder:
        notes.append("The decoder predicts each window's second half from its first.")
    return Examples.of(examples, source, *notes)


def _spread(files: Sequence[Path], tokenizer: Any, room: int, count: int) -> list[list[int]]:
    span = room * _CHARACTERS_PER_TOKEN
    sizes = [file.stat().st_size for file in files]
    if sum(sizes) > max(_READ_WHOLE_BYTES, count * span):
        pieces = [_read_at(files, sizes, start, span) for start in evenly(sum(sizes), count)]
    else:
        text = "\n\n".join(map(_read, files)).strip()
        if len(text) < count * span:  # The windows may touch, so cut them from the tokens.
            ids = encode(tokenizer, text)
            starts = evenly(max(len(ids) // room, 1), count)
            return [ids[start * room : (start + 1) * room] for start in starts]
        pieces = [text[start : start + span] for start in evenly(len(text), count)]
    # A piece starts anywhere, so its first word may be broken.
    starts = [max(piece.find(" ", 0, 40), 0) if i else 0 for i, piece in enumerate(pieces)]
    return [encode(tokenizer, p[start:])[:room] for p, start in zip(pieces, starts, strict=True)]


def _read(path: Path) -> str:
    with as_utf8(path):
        return path.read_text(encoding="utf-8-sig").strip()


def _read_at(files: Sequence[Path], sizes: Sequence[int], start: int, span: int) -> str:
    """About `span` bytes from `start` on, counted through the files one after another."""
    pieces = []
    for path, size in zip(files, sizes, strict=True):
        if start < size and span > 0:
            with path.open("rb") as file, as_utf8(path):
                file.seek(start)
                raw = file.read(span).lstrip(_CONTINUATION_BYTES)
                pieces.append(codecs.getincrementaldecoder("utf-8-sig")().decode(raw))
            span -= size - start
        start = max(start - size, 0)
    return "\n\n".join(pieces).replace("\r\n", "\n")
