"""A corpus of raw token ids, as nanoGPT and llm.c write it."""

from pathlib import Path

import numpy as np

from headgauge.batch import InputSpec
from headgauge.data.dataset import DataOptions, Examples, evenly
from headgauge.data.text import noting_default, window_count
from headgauge.data.tokens import from_ids, window_length
from headgauge.errors import HeadgaugeError

_HEADER_BYTES = 1024
_TYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}  # llm.c's first number.
_SAVED_BY_TORCH = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
_INSPECTED_BYTES = 1 << 16


def read_shard(path: Path, spec: InputSpec, options: DataOptions) -> Examples:
    """Windows spread evenly over the file, of which nothing else is read."""
    ids = _mapped(path, spec)
    if len(ids) < 2:
        raise HeadgaugeError(f"{path} holds fewer than two token ids.")
    length = min(window_length(spec, options), len(ids))
    starts = [i * length for i in evenly(len(ids) // length, window_count(options))]
    examples = [
        from_ids(ids[start : start + length].tolist(), spec, seed=options.seed, number=number)
        for number, start in enumerate(starts)
    ]
    note = f"{path.name} is read as {len(ids):,} token ids of type {ids.dtype.name}."
    return noting_default(Examples.of(examples, str(path), note), options)


def _mapped(path: Path, spec: InputSpec) -> np.ndarray:
    raw: np.ndarray = np.memmap(path, np.uint8, "r")
    if raw[:4].tobytes() in _SAVED_BY_TORCH:
        raise HeadgaugeError(
            f"{path} is an archive, such as torch.save writes, and not raw token ids; save the ids "
            "as a .npy file."
        )
    if dtype := _TYPE_BY_MAGIC.get(int.from_bytes(raw[:4].tobytes(), "little")):
        raw, count = raw[_HEADER_BYTES:], int.from_bytes(raw[8:12].tobytes(), "little")
        if len(raw) != count * np.dtype(dtype).itemsize:
            raise HeadgaugeError(f"{path} does not hold the {count:,} tokens that its header says.")
        return raw.view(dtype)
    if len(raw) % 2:
        raise HeadgaugeError(f"{path} has an odd number of bytes, so it holds no 16-bit token ids.")
    # Wider ids read as 16-bit ones would pass for text with a 0 or 1 after every token.
    for dtype in ("<u8", "<u4"):
        if not len(raw) % np.dtype(dtype).itemsize:
            sample = raw[:_INSPECTED_BYTES].view(dtype)
            if sample.max() < max(spec.vocab_size or 0, 1 << 16):
                return raw.view(dtype)
    return raw.view("<u2")
