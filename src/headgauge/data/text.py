"""Cuts running text into windows that are spread evenly over it."""

import codecs
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headgauge.batch import Example, InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.options import DEFAULT_BATCH_SIZE, DataOptions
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
    return _window_examples(files, "the bundled sample", [length] * count, spec, options).noting(
        f"The bundled sample is small, so only large effects stand out; pass {option('data')} "
        "with text like your own."
    )


def read_text(
    files: Sequence[Path], source: str, spec: InputSpec, options: DataOptions
) -> Examples:
    """Returns windows of the text that these files hold, one after another."""
    lengths = window_lengths(window_count(options), window_length(spec, options), options)
    examples = _window_examples(files, source, lengths, spec, options)
    return noting_default_sample(examples, options)


def window_count(options: DataOptions) -> int:
    """Returns how many windows to take from running text."""
    return options.limit or options.text_windows or options.batch_size or DEFAULT_BATCH_SIZE


def window_lengths(count: int, length: int, options: DataOptions) -> list[int]:
    """Returns the length of each window. Any long ones hold as many tokens as the others."""
    if options.seq_len or not options.long_length:
        return [length] * count
    one_round = [length] * (options.long_length // length) + [options.long_length]
    return list(itertools.islice(itertools.cycle(one_round), count))


def count_windows(n_tokens: int, length: int, options: DataOptions) -> int:
    """Returns how many windows of `window_lengths` hold at most `n_tokens`."""
    lengths = window_lengths(n_tokens // length, length, options)
    return sum(end <= n_tokens for end in itertools.accumulate(lengths))


def spread_over_tokens(n_tokens: int, lengths: Sequence[int]) -> list[slice]:
    """Returns windows of the first `lengths` that fit, spread evenly and without overlap."""
    step = min(lengths)  # Each window starts at a multiple of this.
    n_steps = max(n_tokens // step, 1)
    widths = [math.ceil(length / step) for length in lengths]
    n_fitting = sum(end <= n_steps for end in itertools.accumulate(widths))
    starts = [step * start for start in _spread(n_steps, widths[:n_fitting])]
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]


def _spread(size: int, widths: Sequence[int]) -> list[int]:
    """Returns where each part of `range(size)` starts, if the parts are in these proportions."""
    total = sum(widths)
    return [before * size // total for before in itertools.accumulate(widths[:-1], initial=0)]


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
    lengths: Sequence[int],
    spec: InputSpec,
    options: DataOptions,
) -> Examples:
    tokenizer = require_tokenizer(spec)
    before, after = wrapping(tokenizer)
    rooms = [length - len(before) - len(after) for length in lengths]
    if rooms[0] < 2:
        raise HeadgaugeError(
            f"{option('seq_len', lengths[0])} leaves no room for two tokens of text."
        )
    windows = [ids for ids in _spread_windows(files, tokenizer, rooms) if len(ids) > 1]
    examples = []
    for number, ids in enumerate(windows):
        if spec.prepare_text:  # The model's library adds what it needs, such as a prompt.
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            examples.append(Example(inputs=spec.prepare_text(text, max(lengths))))
        else:
            wrapped = [*before, *ids, *after]
            examples.append(from_ids(wrapped, spec, seed=options.seed, number=number))
    notes = []
    if spec.task.has_decoder:
        notes.append("The decoder predicts each window's second half from its first.")
    return Examples.of(examples, source, *notes)


def _spread_windows(
    files: Sequence[Path], tokenizer: Any, lengths: Sequence[int]
) -> list[list[int]]:
    """Returns a run of token ids for each of `lengths` that fits. The runs do not overlap."""
    widths = [length * _CHARACTERS_PER_TOKEN for length in lengths]
    sizes = [file.stat().st_size for file in files]
    if sum(sizes) > max(_READ_WHOLE_BYTES, sum(widths)):
        places = zip(_spread(sum(sizes), widths), widths, strict=True)
        pieces = [_read_at(files, sizes, start, width) for start, width in places]
    else:
        text = "\n\n".join(read_utf8(file).strip() for file in files).strip()
        if len(text) < sum(widths):  # The windows may touch, so cut them from the tokens.
            ids = encode(tokenizer, text)
            return [ids[window] for window in spread_over_tokens(len(ids), lengths)]
        places = zip(_spread(len(text), widths), widths, strict=True)
        pieces = [text[start : start + width] for start, width in places]
    # Every piece but the first starts anywhere, so its first word may be broken.
    pieces[1:] = [_from_first_space(piece) for piece in pieces[1:]]
    return [encode(tokenizer, text)[:length] for text, length in zip(pieces, lengths, strict=True)]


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
