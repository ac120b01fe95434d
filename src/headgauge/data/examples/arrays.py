"""An array of token ids or of ready inputs, taken apart into examples."""

import numpy as np
import torch

from headgauge.batch import Example, InputSpec, input_key
from headgauge.data.dataset import DataOptions, Examples
from headgauge.data.modality import require_text
from headgauge.data.tokens import from_ids, window_length
from headgauge.errors import HeadgaugeError
from headgauge.spelling import option


def from_array(array: np.ndarray, source: str, spec: InputSpec, options: DataOptions) -> Examples:
    if array.dtype.kind != "f" or spec.modalities == ("text",) or array.ndim < 2:
        require_text(source, spec)
        return _token_rows(array, source, spec, options)
    key = input_key(torch.tensor(array[:1]))
    return Examples(
        get=lambda i: Example(inputs={key: torch.tensor(array[i])}),
        size=len(array[: options.limit]),
        source=source,
    )


def _token_rows(array: np.ndarray, source: str, spec: InputSpec, options: DataOptions) -> Examples:
    """Rows exactly as given. One dimension is cut into windows."""
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise HeadgaugeError(
            f"{source} holds {array.dtype} of shape {array.shape}, and token ids are integers of "
            "shape [n, seq] or [tokens]."
        )
    notes = []
    if array.ndim == 1 and len(array):
        length = min(window_length(spec, options), len(array))
        if rest := len(array) % length:
            notes.append(f"The last {rest} tokens do not fill a window and are not used.")
        array = array[: len(array) - rest].reshape(-1, length)
    elif array.size and options.seq_len not in (None, array.shape[1]):
        notes.append(
            f"{option('seq_len')} is ignored: rows of {array.shape[1]} ids are used as given."
        )
    rows = array[: options.limit] if array.size else array[:0]
    if len(rows) and rows.shape[1] < 2:
        raise HeadgaugeError(f"{source} has sequences of one token, and at least two are needed.")
    return Examples(
        get=lambda i: from_ids(rows[i].tolist(), spec, seed=options.seed, number=i),
        size=len(rows),
        source=source,
        notes=notes,
    )
