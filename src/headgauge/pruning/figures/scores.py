"""Computes the usual scores of tasks from predictions and labels. One that is undefined is NaN."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

_TAG = re.compile(r"([BIELSU])[-_](.+)|([BIO])")
_ROWS_AT_ONCE = 512


def _ranks(values: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
    from scipy.stats import rankdata  # Importing it takes most of a second.

    return rankdata(values)


def spearman(a: Float[np.ndarray, " row"], b: Float[np.ndarray, " row"]) -> float:
    if len(a) < 3 or not (np.ptp(a) > 0 and np.ptp(b) > 0):
        return math.nan
    return float(np.corrcoef(_ranks(a), _ranks(b))[0, 1])


def auc(scores: Float[np.ndarray, " row"], positive: Bool[np.ndarray, " row"]) -> float:
    """Returns the chance that a positive outscores a negative. A tie counts half."""
    n_yes, n_no = int(positive.sum()), int((~positive).sum())
    if not (n_yes and n_no):
        return math.nan
    return float(_ranks(scores)[positive].sum() - n_yes * (n_yes + 1) / 2) / (n_yes * n_no)


def mean_reciprocal_rank(
    scores: Float[np.ndarray, " row"],
    relevant: Bool[np.ndarray, " row"],
    queries: Sequence[Hashable],
) -> float:
    """Averages over queries with both kinds of candidate. A tie goes against the relevant one."""
    reciprocals = []
    for rows in grouped(queries):
        candidates, hits = scores[rows], relevant[rows]
        if hits.any() and not hits.all():
            reciprocals.append(1 / (1 + (candidates[~hits] >= candidates[hits].max()).sum()))
    return mean(reciprocals)


def grouped(keys: Sequence[Hashable]) -> list[list[int]]:
    """Returns the places at which each key stands, leaving out None."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        if key is not None:
            places[key].append(place)
    return list(places.values())


def mean(values: Sequence[float]) -> float:
    """Returns the mean of the values that are defined."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def are_entity_tags(names: Sequence[str]) -> bool:
    return "O" in names and all(map(_TAG.fullmatch, names))


def _entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Reads entities as CoNLL's script does: an inner tag that continues none begins one."""
    entities: list[tuple[str, int, int]] = []
    unfinished = None
    for at, tag in enumerate(tags):
        mark, kind = tag[0], tag[2:]
        if mark in "IEL" and kind == unfinished:
            entities[-1] = kind, entities[-1][1], at
        elif mark != "O":
            entities.append((kind, at, at))
        unfinished = kind if mark in "BI" else None
    return set(entities)


def entity_f1(predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> float:
    """Scores all sentences together. An entity is right if its kind and both its ends are."""
    named, wanted = (
        {(row, entity) for row, tags in enumerate(rows) for entity in _entities(tags)}
        for rows in (predicted, true)
    )
    return 2 * len(named & wanted) / (len(named) + len(wanted)) if wanted else math.nan


def token_f1(predicted: Sequence[int], true: Sequence[int]) -> float:
    return 2 * (Counter(predicted) & Counter(true)).total() / (len(predicted) + len(true))


def nearest_neighbours(rows: Float[Tensor, "row width"]) -> Int[Tensor, " row"]:
    """Returns, for each row, the place of the other row that is nearest by cosine."""
    unit = functional.normalize(rows.double())
    neighbours = []
    for start in range(0, len(unit), _ROWS_AT_ONCE):
        cosines = unit[start : start + _ROWS_AT_ONCE] @ unit.T
        cosines.diagonal(start).fill_(-torch.inf)
        neighbours.append(cosines.argmax(1))
    return torch.cat(neighbours)
