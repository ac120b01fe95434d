"""Rows with a picture or a WAV file, which is opened only when its example is needed."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from headgauge.batch import Example, Inputs, InputSpec
from headgauge.data.dataset import DataOptions, Examples
from headgauge.data.tables.rows import Row, TypedTable, counted
from headgauge.data.tokens import paired, require_tokenizer, wrapping
from headgauge.errors import HeadgaugeError, cause
from headgauge.spelling import option

_DEPTHS = (8, 10, 12, 14, 16)  # The bits that cameras and scanners fill.


def media_examples(table: TypedTable, spec: InputSpec, _options: DataOptions) -> Examples:
    if spec.processor is None:
        raise HeadgaugeError(
            f"{spec.failures.get('processor', 'No preprocessing was found for this model.')} "
            "Name a processor with "
            f"{option('processor')}, or pass ready tensors as a .npy file."
        )
    notes = [*counted(table.skipped), f"Preprocessing: {_describe(spec.processor)}."]
    white = _white_level([row.image for row in table.rows if row.image is not None])
    if white:
        notes.append(f"Pictures of over 8 bits are scaled so that {white:,} is white.")
    transcribed = any(row.recording and row.text for row in table.rows)
    if transcribed and (prefix := wrapping(require_tokenizer(spec))[0]):
        notes.append(f"Transcripts are scored after {spec.tokenizer.decode(prefix)}.")
    return Examples(
        get=lambda i: _example(table.rows[i], spec, white),
        size=len(table.rows),
        source=table.source,
        notes=notes,
    )


def _example(row: Row, spec: InputSpec, white: int) -> Example:
    if row.recording:
        # Speech models are trained on transcripts that start with a space.
        inputs, space = _sound(row.recording, spec.processor), " "
    else:
        inputs, space = _picture(row.image, spec.processor, white), ""
    if row.text:
        ids = require_tokenizer(spec)(space + row.text.strip())["input_ids"]
        if spec.task.has_decoder:
            return paired(inputs, ids, spec)
        inputs = {"input_ids": torch.tensor(ids[: spec.max_length])} | inputs
    return Example(inputs=inputs, targets=row.label)


def _describe(processor: Any) -> str:
    settings = processor.to_dict() if hasattr(processor, "to_dict") else {}
    telling = ("size", "crop_pct", "mean", "std", "interpolation", "sampling_rate")
    shown = [f"{k} {v}" for k, v in settings.items() if k.endswith(telling) and v is not None]
    return ", ".join([type(processor).__name__, *shown])


@contextmanager
def _opened(cell: Any) -> Iterator[Image.Image]:
    try:
        if isinstance(cell, Image.Image):
            yield cell
        else:
            with Image.open(io.BytesIO(cell) if isinstance(cell, bytes) else cell) as image:
                yield image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise HeadgaugeError(f"{_name(cell)} is not a readable image ({cause(error)}).") from error


def _name(cell: Any) -> str:
    return str(cell) if isinstance(cell, Path) else "A picture in the data"


def _is_deep(image: Image.Image) -> bool:
    """Whether Pillow would clip it to 8 bits, and leave it black or white."""
    return image.mode[0] in "IF"


def _white_level(pictures: Sequence[Any]) -> int:
    """The value of white in the deep pictures, or 0 if there are none.

    Files seldom say how many of their bits are in use. One level is chosen for all, from the
    brightest, so that a dark picture stays dark.
    """
    levels = {}
    for cell in pictures:
        with _opened(cell) as image:
            if not _is_deep(image):
                continue
            values = np.asarray(image)
        low, high, floats = values.min(), values.max(), values.dtype.kind == "f"
        tops = (1, 255) if floats else [2**bits - 1 for bits in _DEPTHS]
        if not 0 <= low <= high <= tops[-1]:
            raise HeadgaugeError(
                f"{_name(cell)} holds values from {low:g} to {high:g}, and which is white cannot "
                "be told; save it with 8 or 16 bits, or as floats from 0 to 1."
            )
        levels[min(top for top in tops if top >= high)] = floats
    if len({*levels.values()}) > 1 and 1 in levels:
        raise HeadgaugeError(
            "Some pictures hold floats from 0 to 1 and others integers of over 8 bits; save them "
            "all one way."
        )
    return max(levels, default=0)


def _picture(cell: Any, processor: Any, white: int) -> Inputs:
    with _opened(cell) as opened:
        image = ImageOps.exif_transpose(opened)
        if _is_deep(image):
            values = np.asarray(image, dtype=np.float64)
            scaled = np.rint(values * 255) if white == 1 else values * 256 // (white + 1)
            image = Image.fromarray(scaled.astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB")
    if not hasattr(processor, "to_dict"):  # A plain function from a picture to a tensor.
        return {"pixel_values": processor(image)}
    return {"pixel_values": processor(images=[image], return_tensors="pt")["pixel_values"][0]}


def _sound(path: Path, processor: Any) -> Inputs:
    from scipy import signal
    from scipy.io import wavfile

    try:
        rate, raw = wavfile.read(path)
    except (ValueError, EOFError, OSError) as error:
        raise HeadgaugeError(f"{path} is not a readable WAV file ({cause(error)}).") from error
    samples = raw.astype(np.float32)
    if raw.dtype.kind != "f":
        half = 2.0 ** (8 * raw.dtype.itemsize - 1)
        samples = samples / half - (raw.dtype.kind == "u")
    samples = samples.mean(axis=1) if samples.ndim == 2 else samples
    longest = getattr(processor, "chunk_length", math.inf)
    if len(samples) / rate > longest:
        raise HeadgaugeError(f"{path} lasts over the {longest} s that the model hears; split it.")
    samples = signal.resample_poly(samples, processor.sampling_rate, rate)
    features = processor(samples, sampling_rate=processor.sampling_rate, return_tensors="pt")
    key = processor.model_input_names[0]
    return {key: features[key][0]}
