"""Says which examples may share a batch, and makes the small batches that test this."""

import enum
import itertools
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headgauge.batch import Example
from headgauge.data.dataset import Dataset

Ids = tuple[int, ...]  # The examples of one batch, the longest first.


class Batching(enum.Enum):
    """Lists the ways to batch, from the freest to the strictest."""

    PADDED = "any examples"
    SAME_SHAPE = "only examples of one length"
    ALONE = "one example"

    def split(self, data: Dataset, plan: Sequence[Ids]) -> list[Ids]:
        """Splits the batches of `plan` until they obey this way."""
        if self is Batching.PADDED:
            return list(plan)
        if self is Batching.ALONE:
            return [(example,) for ids in plan for example in ids]
        has_counterfactuals = data.get(0).counterfactual is not None

        def shapes(example: int) -> tuple[torch.Size, ...]:
            other = data.get(example).counterfactual if has_counterfactuals else None
            return (*data.shapes[example], *(tensor.shape for tensor in (other or {}).values()))

        ordered = (sorted(ids, key=shapes, reverse=True) for ids in plan)
        return [tuple(alike) for ids in ordered for _, alike in itertools.groupby(ids, shapes)]


def trial_batches(data: Dataset, plan: Sequence[Ids]) -> list[Ids]:
    """Returns a few batches of one or two examples that between them strain every shortcut.

    The last example of each is the one that a shortcut could spoil.
    """
    tokens = data.get(0).inputs.get("input_ids")
    if tokens is None or tokens.ndim > 1:  # Pictures and sounds are slow to open.
        ends = [(ids[0], ids[-1]) if len(ids) > 1 else ids for ids in plan]
        return [max(ends, key=lambda ids: _mixing(data, ids))]
    strains = {trial: strain for ids in plan for trial, strain in _candidates(data, ids)}
    if not strains:
        return [plan[0][:1]]
    trials: list[Ids] = []
    for kind in sorted(next(iter(strains.values()))):
        hardest = max(strains, key=lambda trial: strains[trial][kind])
        enough = min(strains[hardest][kind], 2)  # Two positions show a fault as well as many.
        if not trials or max(strains[trial][kind] for trial in trials) < enough:
            trials.append(hardest)
    return trials


def _candidates(data: Dataset, ids: Ids) -> Iterator[tuple[Ids, dict[str, int]]]:
    """Yields small parts of a batch, each with how far it strains each kind of shortcut."""
    examples = {i: data.get(i) for i in ids}
    tokens = {i: example.inputs["input_ids"].tolist() for i, example in examples.items()}
    neighbours = itertools.pairwise(sorted(ids, key=tokens.__getitem__))
    alike_pairs = [tuple(sorted(pair, key=ids.index)) for pair in neighbours]
    padded_pairs = [(ids[0], i) for i in ids[1:]]
    for trial in [*alike_pairs, *padded_pairs, ids[:1]]:
        is_scored = _is_scored(examples[trial[-1]])
        if not is_scored.any():
            continue
        last_scored = int(is_scored.nonzero()[-1])
        shared = len(os.path.commonprefix([tokens[i] for i in trial])) if len(trial) > 1 else 0
        strain = {
            "other rows": _mixing(data, trial),
            "shared prefix": shared,
            "unscored before": last_scored + 1 - int(is_scored.sum()),
            "unscored after": len(is_scored) - 1 - last_scored,
        }
        yield trial, strain


def _mixing(data: Dataset, ids: Ids) -> int:
    """Returns zero for one example, one for two, and more by how far the last is padded."""
    return len(ids) - 1 + data.lengths[ids[0]] - data.lengths[ids[-1]]


def _is_scored(example: Example) -> Tensor:
    return torch.stack(list(example.masks.values())).any(0).flatten()
