"""Makes probes that score the positions where the input is one chosen token, the *marker*."""

from collections.abc import Mapping
from dataclasses import replace

from headgauge.batch import MAIN, Example
from headgauge.data.dataset import Dataset
from headgauge.errors import HeadgaugeError


def with_markers(data: Dataset, markers: Mapping[str, int] | None) -> Dataset:
    """Returns `data` with one more mask for each marker, so that one sweep scores them all."""
    if not markers:
        return data
    _check_markers(data, markers)

    def marked_example(i: int) -> Example:
        example = data.get(i)
        ids = example.inputs["input_ids"]
        scored = next(iter(example.masks.values()))
        masks = {name: scored & (ids == token) for name, token in markers.items()}
        return replace(example, masks=example.masks | masks)

    return replace(data, get=marked_example)


def _check_markers(data: Dataset, markers: Mapping[str, int]) -> None:
    spec = data.spec
    if not spec.task.causal:
        raise HeadgaugeError("Marker probes need a model that predicts the next token.")
    for name, token in markers.items():
        if name in data.n_scored or name == MAIN:
            raise HeadgaugeError(f"The name {name!r} is taken; give the marker another.")
        if not isinstance(token, int) or token < 0:
            raise HeadgaugeError(f"The marker {name}={token} is not a token id.")
        if spec.vocab_size and token >= spec.vocab_size:
            raise HeadgaugeError(
                f"The marker {name}={token} is not a token id below {spec.vocab_size}."
            )
