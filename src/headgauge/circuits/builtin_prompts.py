"""A task that needs no file: who is given something, when one of two names is repeated.

It is the indirect-object task of Wang et al. (arXiv 2211.00593), filled into a template.
"""

import statistics

import numpy as np

from headgauge.batch import InputSpec
from headgauge.data.tokens import encode
from headgauge.errors import HeadgaugeError
from headgauge.spelling import option

SOURCE = "the built-in task of indirect objects"
_TEMPLATE = "After {} and {} arrived at the {}, {} handed a {} to"
_NAMES = (
    *("Alice", "Anna", "Ben", "Daniel", "David", "Emma", "Frank", "George", "Grace", "Henry"),
    *("Jack", "James", "Jane", "Laura", "Lucy", "Mark", "Mary", "Paul", "Sarah", "Tom"),
)
_PLACES = ("station", "house", "market", "hospital", "river", "library")
_THINGS = ("letter", "book", "key", "map", "coin", "bag")
_N_ROWS, _NAMES_IN_A_ROW = 64, 5


def usable_names(spec: InputSpec) -> list[str]:
    """Those of the commonest length in tokens, which differ in their first. Enough, or none."""
    if spec.tokenizer is None or not (spec.task.causal or spec.task.hides_tokens):
        return []
    tokens = {name: encode(spec.tokenizer, f" {name}") for name in _NAMES}
    length = statistics.mode(map(len, tokens.values()))
    names = {tuple(ids): name for name, ids in tokens.items() if len(ids) == length}
    return [*names.values()] if len(names) >= _NAMES_IN_A_ROW else []


def indirect_objects(spec: InputSpec, seed: int) -> list[dict[str, str]]:
    """A counterfactual has three other names, so that nothing in it points to the answer."""
    if not (names := usable_names(spec)):
        raise HeadgaugeError(
            "The built-in task needs a language model whose tokenizer knows English names; pass a "
            f"table of prompt, counterfactual, answer and distractor as {option('data')}."
        )
    random, rows = np.random.default_rng(seed), []
    for number in range(_N_ROWS):
        giver, taker, *others = random.choice(names, _NAMES_IN_A_ROW, replace=False).tolist()
        pair = (giver, taker) if number % 2 else (taker, giver)
        place, thing = random.choice(_PLACES), random.choice(_THINGS)
        rows.append(
            {
                "prompt": _TEMPLATE.format(*pair, place, giver, thing),
                "counterfactual": _TEMPLATE.format(*others[:2], place, others[2], thing),
                "answer": taker,
                "distractor": giver,
            }
        )
    return rows
