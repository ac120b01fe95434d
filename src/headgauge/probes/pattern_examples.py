"""Records every head's attention on one short input, small enough to keep with the results."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Inputs, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.showing import spelled
from headgauge.data.tokens import from_ids
from headgauge.engine.running.fit import why_not
from headgauge.errors import Unsupported
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.probes.patterns import layer_patterns
from headgauge.results.probes import PatternExample

_SENTENCE = "The red fox ran home, and the red fox slept."
_MOST_SHOWN = 16  # Rows, and columns.
_Pattern = Float[Tensor, "head query key"]
_Shown = Float[Tensor, "head row column"]


def pattern_examples(model: Attached, data: Dataset) -> tuple[PatternExample, ...]:
    """Returns each layer's attention on a short text, or else on the first example of `data`."""
    inputs = data.batch([0]).inputs
    if "input_ids" in inputs and inputs["input_ids"].ndim > 2:
        raise Unsupported("Patterns are not shown for examples that hold several texts.")
    if inputs.keys() <= {"input_ids", "decoder_input_ids", "token_type_ids"}:
        short_text = _short_text(model.spec, inputs["input_ids"][0])
        if not why_not(model, short_text):
            inputs = short_text
    with model.evaluating():
        return tuple(
            _layer_example(model.sites[layer], pattern[0], inputs, model.spec)
            for layer, pattern in layer_patterns(model, inputs)
        )


def _short_text(spec: InputSpec, ids: Tensor) -> Inputs:
    """Returns a fixed sentence as inputs, or without a tokenizer the start of `ids`."""
    if spec.tokenizer is not None:
        ids = torch.tensor(spec.tokenizer(_SENTENCE)["input_ids"])
    ids = ids[: min(_MOST_SHOWN, spec.max_length or _MOST_SHOWN)]
    if not spec.task.has_decoder:
        return {"input_ids": ids[None]}
    example = from_ids(ids, spec, seed=0, number=0)
    return {key: tensor[None] for key, tensor in example.inputs.items()}


def _layer_example(
    site: Site, pattern: _Pattern, inputs: Inputs, spec: InputSpec
) -> PatternExample:
    stack = site.architecture.stack
    sees_picture = "pixel_values" in inputs and stack not in ("text", "dec", "cross")
    has_grid = sees_picture and math.isqrt(pattern.shape[2]) > 1
    caption, shown = _on_patches(pattern) if has_grid else _pooled(pattern)
    weights = np.full((site.layer.n_heads, *shown.shape[1:]), np.nan)
    weights[list(site.heads)] = shown.double().numpy().round(2)

    def labels(key: str, n_shown: int) -> tuple[str, ...]:
        """Returns the tokens of one input, if each has a row or a column to itself."""
        if sees_picture or key not in inputs or inputs[key].shape[1] != n_shown:
            return ()
        return spelled(spec.tokenizer, inputs[key][0].tolist())

    queries = "decoder_input_ids" if stack in ("dec", "cross") else "input_ids"
    keys = "decoder_input_ids" if stack == "dec" else "input_ids"
    return PatternExample(
        layer=site.name,
        caption=caption,
        weights=weights,
        rows=labels(queries, shown.shape[1]),
        columns=labels(keys, shown.shape[2]),
    )


def _on_patches(pattern: _Pattern) -> tuple[str, _Shown]:
    """Returns a caption, and the first position's attention laid out as a picture's patches."""
    side = math.isqrt(pattern.shape[2])
    # Tokens that stand for no patch, such as the class token, come before the patches.
    grid = pattern[:, 0, -side * side :].unflatten(1, (side, side))
    grid = functional.adaptive_avg_pool2d(grid, min(side, _MOST_SHOWN))
    caption = "From the first position to each patch of the first picture; the largest is 1."
    return caption, grid / grid.amax((1, 2), keepdim=True).clamp_min(1e-12)


def _pooled(pattern: _Pattern) -> tuple[str, _Shown]:
    """Returns a caption, and the pattern with neighbouring positions pooled if it is too large."""
    n_queries, n_keys = pattern.shape[1:]
    caption = "Each row attends to the columns."
    if max(n_queries, n_keys) <= _MOST_SHOWN:
        return caption, pattern
    n_rows = min(n_queries, _MOST_SHOWN)
    n_columns = min(n_keys, _MOST_SHOWN)
    means = functional.adaptive_avg_pool2d(pattern, (n_rows, n_columns))
    return f"{caption} Neighbouring positions are pooled.", means * n_keys / n_columns
