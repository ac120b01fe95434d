"""Where heads look. One layer's patterns are held at a time."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Batch, Inputs, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.showing import spelled
from headgauge.data.tokens import from_ids
from headgauge.engine.observing.heads import attention_calls
from headgauge.engine.running.fit import why_not
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.errors import Unsupported
from headgauge.heads import all_heads
from headgauge.models.attached.model import Attached
from headgauge.models.attached.patterns import read_pattern
from headgauge.probes.roles import grade
from headgauge.results.layers import PerLayer, per_layer
from headgauge.results.probes import PATTERN_TITLES, PatternExample, RoleGrade

_SENTENCE = "The red fox ran home, and the red fox slept."
_MOST_SHOWN = 16


def layer_patterns(model: Attached, inputs: Inputs) -> Iterator[tuple[int, Tensor]]:
    model.require("patterns")
    run = Runner(model).on_inputs(inputs)
    calls, n_rows = attention_calls(run), len(run.batch)
    for layer, site in enumerate(model.sites):
        if site.heads and layer in calls:
            yield layer, read_pattern(site, calls[layer], n_rows=n_rows).cpu()


def pattern_scores(
    model: Attached, data: Dataset
) -> tuple[dict[str, PerLayer], dict[str, RoleGrade]]:
    """Each head's mean attention to the positions that a role looks at, and how sure that is."""
    model.require("patterns")
    first = data.get(0).inputs
    if first.keys() - {"token_type_ids"} != {"input_ids"} or first["input_ids"].ndim != 1:
        raise Unsupported("Pattern scores need a model that reads one sequence of tokens.")
    heads = all_heads(layers := model.layers)

    def shares(batch: Batch) -> Tensor:
        """As (head, role, sums). The last head is one that attends evenly."""
        looks, even = _looks(batch.inputs, model.spec)
        patterns = itertools.chain((p for _, p in layer_patterns(model, batch.inputs)), [even])
        sums = torch.cat([torch.einsum("bhqk,rbqk->hrb", p, looks) for p in patterns]).double()
        return reduce_examples(sums, 0 * sums, looks.any(3).sum(2).double())

    with model.evaluating():
        totals = Totals(torch.stack([*Passes.over(model, data).map(shares)]).sum(0).numpy())
    scores, grades = {}, {}
    for at, role in enumerate(PATTERN_TITLES):
        (*score, chance), margin = totals.change[:, at], totals.margin[:-1, at]
        low, high = (
            per_layer(layers, dict(zip(heads, np.clip(ends, 0, 1), strict=True)))
            for ends in (score - margin, score + margin)
        )
        scores[role] = per_layer(layers, dict(zip(heads, score, strict=True)))
        grades[role] = grade(layers, scores[role], low, high, float(chance))
    return scores, grades


def _looks(
    inputs: Inputs, spec: InputSpec
) -> tuple[Float[Tensor, "role batch query key"], Float[Tensor, "batch 1 query key"]]:
    """Where each role looks from each position that gives it something to look at, and the pattern
    of a head that attends evenly."""
    ids = inputs["input_ids"]
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    unknown = getattr(spec.tokenizer, "unk_token_id", None)
    special = [i for i in getattr(spec.tokenizer, "all_special_ids", ()) if i != unknown]
    word = real & ~torch.isin(ids, torch.tensor(special, dtype=ids.dtype))
    query, key = torch.arange(ids.shape[1])[:, None], torch.arange(ids.shape[1])
    copies = (ids[:, :, None] == ids[:, None]) & (key < query) & word[..., None]
    has_next = functional.pad(word[:, 1:], (0, 1))[..., None]
    later = word[..., None] & (query > 1)  # From position 1, the previous is the first.
    looks = {
        "induction": copies.roll(1, 2) & has_next,
        "previous_token": later & (key == query - 1),
        "duplicate_token": copies,
        "sink": later & (key == 0),
    }
    visible = real[:, None] & ((key <= query) | (not spec.task.causal))
    even = visible / visible.sum(2, keepdim=True)
    return torch.stack([looks[role] for role in PATTERN_TITLES]).float(), even[:, None]


def pattern_examples(model: Attached, data: Dataset) -> tuple[PatternExample, ...]:
    """Every head's attention on one short input, small enough to keep with the results."""
    spec, inputs = model.spec, data.batch([0]).inputs
    if "input_ids" in inputs and inputs["input_ids"].ndim > 2:
        raise Unsupported("Patterns are not shown for examples that hold several texts.")
    if inputs.keys() <= {"input_ids", "decoder_input_ids", "token_type_ids"}:
        short = _short_text(spec, inputs["input_ids"][0])
        inputs = inputs if why_not(model, short) else short

    def labels(key: str, count: int) -> tuple[str, ...]:
        ids = inputs[key][0].tolist() if key in inputs else []
        return spelled(spec.tokenizer, ids) if len(ids) == count else ()

    examples = []
    with model.evaluating():
        for layer, patterns in layer_patterns(model, inputs):
            site = model.sites[layer]
            stack = site.architecture.stack
            pictures = "pixel_values" in inputs and stack not in ("text", "dec", "cross")
            caption, shown = _shrunk(patterns[0], pictures=pictures)
            weights = np.full((site.layer.n_heads, *shown.shape[1:]), np.nan)
            weights[list(site.heads)] = shown.double().numpy().round(2)
            rows = "decoder_input_ids" if stack in ("dec", "cross") else "input_ids"
            columns = "decoder_input_ids" if stack == "dec" else "input_ids"
            examples.append(
                PatternExample(
                    layer=site.name,
                    caption=caption,
                    weights=weights,
                    rows=() if pictures else labels(rows, shown.shape[1]),
                    columns=() if pictures else labels(columns, shown.shape[2]),
                )
            )
    return tuple(examples)


def _short_text(spec: InputSpec, ids: Tensor) -> Inputs:
    if spec.tokenizer is not None:
        ids = torch.tensor(spec.tokenizer(_SENTENCE)["input_ids"])
    ids = ids[: min(_MOST_SHOWN, spec.max_length or _MOST_SHOWN)]
    if not spec.task.has_decoder:
        return {"input_ids": ids[None]}
    return {key: x[None] for key, x in from_ids(ids, spec, seed=0, number=0).inputs.items()}


def _shrunk(patterns: Tensor, *, pictures: bool) -> tuple[str, Tensor]:
    n_queries, n_sources = patterns.shape[1:]
    side = math.isqrt(n_sources)
    if pictures and side > 1:
        grid = patterns[:, 0, -side * side :].unflatten(1, (side, side))
        grid = functional.adaptive_avg_pool2d(grid, min(side, _MOST_SHOWN))
        caption = "From the first position to each patch of the first picture; the largest is 1."
        return caption, grid / grid.amax((1, 2), keepdim=True).clamp_min(1e-12)
    caption = "Each row attends to the columns."
    if max(n_queries, n_sources) <= _MOST_SHOWN:
        return caption, patterns
    size = min(n_queries, _MOST_SHOWN), min(n_sources, _MOST_SHOWN)
    pooled = functional.adaptive_avg_pool2d(patterns, size) * n_sources / size[1]
    return f"{caption} Neighbouring positions are pooled.", pooled
