"""Builds examples from a corpus of raw token ids, as nanoGPT and llm.c write it."""

from pathlib import Path

import numpy as np

from headgauge.batch import InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.options import DataOptions
from headgauge.data.text import (
    noting_default_sample,
    spread_over_tokens,
    window_count,
    window_lengths,
)
from headgauge.data.tokens import from_ids, window_length
from headgauge.errors import HeadgaugeError

# llm.c's header holds 32-bit numbers: one that gives the type, a version, and the count of tokens.
_HEADER_BYTES = 1024
_TYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_SAVED_BY_TORCH = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
_INSPECTED_BYTES = 1 << 16


def read_shard(path: Path, spec: InputSpec, options: DataOptions) -> Examples:
    """Returns windows that are spread evenly over the file, of which nothing else is read."""
    ids = _map_token_ids(path, spec)
    if len(ids) < 2:
        raise HeadgaugeError(f"{path} holds fewer than two token ids.")
    lengths = window_lengths(window_count(options), window_length(spec, options), options)
    examples = [
        from_ids(ids[window].tolist(), spec, seed=options.seed, number=number)
        for number, window in enumerate(spread_over_tokens(len(ids), lengths))
    ]
    note = f"{path.name} is read as {len(ids):,} token ids of type {ids.dtype.name}."
    return noting_default_sample(Examples.of(examples, str(path), note), options)


def _map_token_ids(path: Path, spec: InputSpec) -> np.ndarray:
    """Maps the file into memory, as integers of the width that its header or its values show."""
    raw: np.ndarray = np.memmap(path, np.uint8, "r")
    magic = raw[:4].tobytes()
    if magic in _SAVED_BY_TORCH:
        raise HeadgaugeError(
            f"{path} is an archive, such as torch.save writes, and not raw token ids; save the ids "
            "as a .npy file."
        )
    declared_type = _TYPE_BY_MAGIC.get(int.from_bytes(magic, "little"))
    if declared_type:
        count = int.from_bytes(raw[8:12].tobytes(), "little")
        body = raw[_HEADER_BYTES:]
        if len(body) != count * np.dtype(declared_type).itemsize:
            raise HeadgaugeError(f"{path} does not hold the {count:,} tokens that its header says.")
        return body.view(declared_type)
    if len(raw) % 2:
        raise HeadgaugeError(f"{path} has an odd number of bytes, so it holds no 16-bit token ids.")
    # Wider ids read as 16-bit ones would pass for text with a 0 or 1 after every token.
    for wide_type in ("<u8", "<u4"):
        if len(raw) % np.dtype(wide_type).itemsize == 0:
            sample = raw[:_INSPECTED_BYTES].view(wide_type)
            if sample.max() < max(spec.vocab_size or 0, 1 << 16):
                return raw.view(wide_type)
    return raw.view("<u2")
