"""The usual scores of tasks, from predictions and labels. NaN where a score is not defined."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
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
    """The chance that a positive outscores a negative, by Mann and Whitney's U. A tie is half."""
    n_yes, n_no = int(positive.sum()), int((~positive).sum())
    if not (n_yes and n_no):
        return math.nan
    return float(_ranks(scores)[positive].sum() - n_yes * (n_yes + 1) / 2) / (n_yes * n_no)


def mean_reciprocal_rank(
    scores: Float[np.ndarray, " row"],
    relevant: Bool[np.ndarray, " row"],
    queries: Sequence[Hashable],
) -> float:
    """Over the queries that have both kinds of candidate. A tie goes against the relevant one."""
    reciprocals = []
    for rows in grouped(queries):
        own, hits = scores[rows], relevant[rows]
        if hits.any() and not hits.all():
            reciprocals.append(1 / (1 + (own[~hits] >= own[hits].max()).sum()))
    return mean(reciprocals)


def grouped(keys: Sequence[Hashable]) -> list[list[int]]:
    """The places of each key but None."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        if key is not None:
            places[key].append(place)
    return list(places.values())


def mean(values: Sequence[float]) -> float:
    """Of those that are defined."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def are_entity_tags(names: Sequence[str]) -> bool:
    return "O" in names and all(map(_TAG.fullmatch, names))


def _entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """As CoNLL's script reads them: an inner tag that continues no entity begins one."""
    found: list[tuple[str, int, int]] = []
    unfinished = None
    for at, tag in enumerate(tags):
        mark, kind = tag[0], tag[2:]
        if mark in "IEL" and kind == unfinished:
            found[-1] = kind, found[-1][1], at
        elif mark != "O":
            found.append((kind, at, at))
        unfinished = kind if mark in "BI" else None
    return set(found)


def entity_f1(predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> float:
    """Over all sentences together. An entity is right if its kind and both its ends are."""
    given, wanted = (
        {(row, entity) for row, tags in enumerate(rows) for entity in _entities(tags)}
        for rows in (predicted, true)
    )
    return 2 * len(given & wanted) / (len(given) + len(wanted)) if wanted else math.nan


def token_f1(predicted: Sequence[int], true: Sequence[int]) -> float:
    return 2 * (Counter(predicted) & Counter(true)).total() / (len(predicted) + len(true))


def neighbours_kept(before: Float[Tensor, "row width"], after: Float[Tensor, "row width"]) -> float:
    """The share of rows whose nearest other row, by cosine, is the same on both sides."""

    def nearest(rows: Tensor) -> Tensor:
        unit, found = functional.normalize(rows.double()), []
        for start in range(0, len(unit), _ROWS_AT_ONCE):
            cosines = unit[start : start + _ROWS_AT_ONCE] @ unit.T
            cosines.diagonal(start).fill_(-torch.inf)
            found.append(cosines.argmax(1))
        return torch.cat(found)

    if len(before) < 3:
        return math.nan
    return float((nearest(before) == nearest(after)).double().mean())
