"""Scores each head by how much of its attention goes where a role would look."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from headgauge.batch import Batch, Inputs, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import attention_calls, mean_pattern
from headgauge.engine.running.passes import Passes
from headgauge.engine.running.runner import Runner
from headgauge.engine.scoring.totals import Totals, reduce_examples
from headgauge.errors import Unsupported
from headgauge.heads import all_heads
from headgauge.models.attached.model import Attached
from headgauge.probes.roles import grade
from headgauge.results.layers import PerLayer, per_layer
from headgauge.results.probes import PATTERN_TITLES, RoleGrade


def layer_patterns(model: Attached, inputs: Inputs) -> Iterator[tuple[int, Tensor]]:
    """Yields each layer's number and its attention, so that only one layer's is held at a time."""
    model.require("patterns")
    run = Runner(model).on_inputs(inputs)
    for layer, calls in attention_calls(run).items():
        yield layer, mean_pattern(model.sites[layer], calls, len(run.batch))


def pattern_scores(
    model: Attached, data: Dataset
) -> tuple[dict[str, PerLayer], dict[str, RoleGrade]]:
    """Returns for each role every head's mean attention to the role's keys, and their grade."""
    model.require("patterns")
    inputs = data.get(0).inputs
    if inputs.keys() - {"token_type_ids"} != {"input_ids"} or inputs["input_ids"].ndim != 1:
        raise Unsupported("Pattern scores need a model that reads one sequence of tokens.")
    with model.evaluating():
        by_batch = list(Passes.over(model, data).map(lambda batch: _batch_sums(model, batch)))
    totals = Totals(torch.stack(by_batch).sum(0).numpy())

    def by_head(values: np.ndarray) -> PerLayer:
        return per_layer(model.layers, dict(zip(all_heads(model.layers), values, strict=True)))

    scores = {}
    grades = {}
    for column, role in enumerate(PATTERN_TITLES):
        of_heads = totals[:-1, column]
        chance = float(totals[-1, column].change)
        scores[role] = by_head(of_heads.change)
        low = by_head(np.clip(of_heads.change - of_heads.margin, 0, 1))
        high = by_head(np.clip(of_heads.change + of_heads.margin, 0, 1))
        grades[role] = grade(model.layers, scores[role], low, high, chance)
    return scores, grades


def _batch_sums(model: Attached, batch: Batch) -> Float[Tensor, "head role sum"]:
    """Returns the sums of `reduce_examples` for each head, and last for one that attends evenly."""
    role_keys = _role_keys(batch.inputs, model.spec)

    def attention_to_role_keys(pattern: Tensor) -> Tensor:
        return torch.einsum("bhqk,rbqk->hrb", pattern, role_keys)

    patterns = layer_patterns(model, batch.inputs)
    by_layer = [attention_to_role_keys(pattern) for _, pattern in patterns]
    by_chance = attention_to_role_keys(_even_pattern(batch.inputs, model.spec))
    sums = torch.cat([*by_layer, by_chance]).double()
    n_queries = role_keys.any(3).sum(2).double()  # Only those that have a key to look at count.
    return reduce_examples(sums, torch.zeros_like(sums), n_queries)


def _role_keys(inputs: Inputs, spec: InputSpec) -> Float[Tensor, "role batch query key"]:
    """Returns 1 at each key that a role looks at from each query, and 0 elsewhere."""
    ids = inputs["input_ids"]
    unknown = getattr(spec.tokenizer, "unk_token_id", None)
    special = [i for i in getattr(spec.tokenizer, "all_special_ids", ()) if i != unknown]
    is_word = _unpadded(inputs) & ~torch.isin(ids, torch.tensor(special, dtype=ids.dtype))
    key = torch.arange(ids.shape[1])
    query = key[:, None]
    is_earlier_copy = (ids[:, :, None] == ids[:, None]) & (key < query) & is_word[..., None]
    word_follows = functional.pad(is_word[:, 1:], (0, 1))[..., None]
    # At position 1 the previous token is also the first, so the two roles cannot be told apart.
    is_later_word = is_word[..., None] & (query > 1)
    keys = {
        "induction": is_earlier_copy.roll(1, 2) & word_follows,
        "previous_token": is_later_word & (key == query - 1),
        "duplicate_token": is_earlier_copy,
        "sink": is_later_word & (key == 0),
    }
    return torch.stack([keys[role] for role in PATTERN_TITLES]).float()


def _even_pattern(inputs: Inputs, spec: InputSpec) -> Float[Tensor, "batch 1 query key"]:
    """Returns the pattern of a head that attends evenly to all that it can see."""
    length = inputs["input_ids"].shape[1]
    may_look = torch.ones(length, length, dtype=torch.bool)
    if spec.task.causal:
        may_look = may_look.tril()
    is_visible = _unpadded(inputs)[:, None] & may_look
    return (is_visible / is_visible.sum(2, keepdim=True))[:, None]


def _unpadded(inputs: Inputs) -> Bool[Tensor, "batch seq"]:
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
