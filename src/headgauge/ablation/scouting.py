"""Looks for the few examples that carry a head's damage, which a random draw would miss.

A confident model's loss is flat, so the gradient can be a ten-thousandth of the damage. Yet among
one head's examples, those with the largest estimates are still the likeliest to flip. So each head
is first measured on those. No chance is involved, so that biases nothing.
"""

import numpy as np

from headgauge.ablation.estimator import MeasureChanges, Scouted, Table
from headgauge.data.dataset import Dataset


def few_examples_may_matter(data: Dataset) -> bool:
    """Tells whether an example has one or a few predictions. In running text, many even out."""
    return data.answers or not data.spec.task.predicts_tokens


def scout(first_order: Table, measure_changes: MeasureChanges, n_examples: int) -> Scouted:
    """Measures each head exactly on the `n_examples` on which its own estimates are largest."""
    largest = np.argsort(-np.abs(first_order), axis=1, kind="stable")[:, :n_examples]
    is_scouted = np.zeros(first_order.shape, bool)
    np.put_along_axis(is_scouted, largest, True, axis=1)
    errors = np.zeros(first_order.shape)
    # A head's examples share a batch, which is faster than one example shared by its heads.
    for head, columns in enumerate(np.sort(largest, axis=1)):
        exact = measure_changes([head], columns.tolist())[0]
        errors[head, columns] = exact - first_order[head, columns]
    return Scouted(is_scouted, errors)
