"""Looks for the few examples that carry a head's damage, which a random draw would miss.

A confident model's loss is flat, so the gradient can be a ten-thousandth of the damage. Yet among
one head's examples, those with the largest estimates are still the likeliest to flip. So each head
is first measured on those. No chance is involved, so that biases nothing.
"""

import numpy as np

from headgauge.ablation.estimator import MeasureChanges, Scouted, Table
from headgauge.data.dataset import Dataset

# Heads share most of a pass, so all on one example cost no more than this share does one by one.
_SHARE_OF_HEADS_FOR_A_SWEEP = 0.3


def few_examples_may_matter(data: Dataset) -> bool:
    """Tells whether an example has one or a few predictions. In running text, many even out."""
    return data.answers or not data.spec.task.predicts_tokens


def scout(first_order: Table, measure_changes: MeasureChanges, n_examples: int) -> Scouted:
    """Measures each head exactly on the `n_examples` on which its own estimates are largest."""
    largest = np.argsort(-np.abs(first_order), axis=1, kind="stable")[:, :n_examples]
    is_scouted = np.zeros(first_order.shape, bool)
    np.put_along_axis(is_scouted, largest, True, axis=1)
    exact = first_order.copy()
    is_popular = is_scouted.mean(0) >= _SHARE_OF_HEADS_FOR_A_SWEEP
    if is_popular.any():
        heads = np.flatnonzero(is_scouted[:, is_popular].any(1))
        columns = np.flatnonzero(is_popular)
        exact[np.ix_(heads, columns)] = measure_changes(heads.tolist(), columns.tolist())
    for head, is_left in enumerate(is_scouted & ~is_popular):
        if is_left.any():
            exact[head, is_left] = measure_changes([head], np.flatnonzero(is_left).tolist())[0]
    return Scouted(is_scouted, np.where(is_scouted, exact - first_order, 0))
