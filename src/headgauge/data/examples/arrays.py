"""Builds examples from an array of token ids or of ready inputs."""

from typing import Any

import numpy as np
import torch

from headgauge.batch import Example, InputSpec, input_key
from headgauge.data.dataset import Examples
from headgauge.data.modality import require_text
from headgauge.data.options import DataOptions
from headgauge.data.sampling import take_ids
from headgauge.data.text import count_windows, window_lengths
from headgauge.data.tokens import from_ids, window_length
from headgauge.errors import HeadgaugeError
from headgauge.spelling import option


def from_array(array: np.ndarray, source: str, spec: InputSpec, options: DataOptions) -> Examples:
    """Returns an example for each row of an array, which is read only when it is needed."""
    holds_features = array.dtype.kind == "f" and array.ndim >= 2 and spec.modalities != ("text",)
    if not holds_features:
        require_text(source, spec)
        return _from_token_ids(array, source, spec, options)
    key = input_key(torch.tensor(array[:1]))
    rows = take_ids(len(array), options.limit, options.seed)
    return Examples(
        get=lambda i: Example(inputs={key: torch.tensor(array[rows[i]])}),
        size=len(rows),
        source=source,
    )


def _from_token_ids(
    array: np.ndarray, source: str, spec: InputSpec, options: DataOptions
) -> Examples:
    """Takes rows exactly as they are given, and cuts an array of one dimension into windows."""
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise HeadgaugeError(
            f"{source} holds {array.dtype} of shape {array.shape}, and token ids are integers of "
            "shape [n, seq] or [tokens]."
        )
    if not array.size:
        return Examples.of([], source)
    notes = []
    windows: Any = array
    if array.ndim == 1:
        length = min(window_length(spec, options), len(array))
        lengths = window_lengths(count_windows(len(array), length, options), length, options)
        *windows, left_over = np.split(array, np.cumsum(lengths))
        if len(left_over):
            notes.append(f"The last {len(left_over)} tokens do not fill a window and are not used.")
    elif options.seq_len not in (None, array.shape[1]):
        notes.append(
            f"{option('seq_len')} is ignored: rows of {array.shape[1]} ids are used as given."
        )
    if len(windows[0]) < 2:
        raise HeadgaugeError(f"{source} has sequences of one token, and at least two are needed.")
    rows = take_ids(len(windows), options.limit, options.seed)
    return Examples(
        get=lambda i: from_ids(windows[rows[i]].tolist(), spec, seed=options.seed, number=i),
        size=len(rows),
        source=source,
        notes=notes,
    )
