"""Makes the prompts that `trace` uses when it is given none.

They are the indirect-object task of Wang et al. (arXiv 2211.00593), filled into a template: two
people are named, one is named again as the giver, and the answer is the other.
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
_N_ROWS = 64
_NAMES_IN_A_ROW = 5  # Two in the prompt, and three in its counterfactual.


def usable_names(spec: InputSpec) -> list[str]:
    """Returns the names that this model's prompts can hold, or none if there are too few.

    A prompt and its counterfactual must be equally long, so all names have the commonest length in
    tokens. Names that the tokenizer spells alike, such as unknown words, count once.
    """
    if spec.tokenizer is None or not (spec.task.causal or spec.task.hides_tokens):
        return []
    tokens_of = {name: encode(spec.tokenizer, f" {name}") for name in _NAMES}
    length = statistics.mode(len(ids) for ids in tokens_of.values())
    by_tokens = {tuple(ids): name for name, ids in tokens_of.items() if len(ids) == length}
    return list(by_tokens.values()) if len(by_tokens) >= _NAMES_IN_A_ROW else []


def indirect_objects(spec: InputSpec, seed: int) -> list[dict[str, str]]:
    """Returns rows of prompt, counterfactual, answer and distractor.

    A counterfactual has three other names, so that nothing in it points to the answer.
    """
    names = usable_names(spec)
    if not names:
        raise HeadgaugeError(
            "The built-in task needs a language model whose tokenizer knows English names; pass a "
            f"table of prompt, counterfactual, answer and distractor as {option('data')}."
        )
    random = np.random.default_rng(seed)
    rows = []
    for number in range(_N_ROWS):
        giver, taker, *others = random.choice(names, _NAMES_IN_A_ROW, replace=False).tolist()
        pair = (giver, taker) if number % 2 else (taker, giver)
        place = random.choice(_PLACES)
        thing = random.choice(_THINGS)
        rows.append(
            {
                "prompt": _TEMPLATE.format(*pair, place, giver, thing),
                "counterfactual": _TEMPLATE.format(*others[:2], place, others[2], thing),
                "answer": taker,
                "distractor": giver,
            }
        )
    return rows
