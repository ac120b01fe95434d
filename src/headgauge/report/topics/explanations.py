"""Writes the findings on where one head matters, and what it does there."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from headgauge.report.topics.damage import one_head_sentence
from headgauge.report.words import Detail, last_characters, number, percent, quoted, with_unit
from headgauge.results.circuits import Passage
from headgauge.results.results import Sections

_N_PASSAGES = 3
_N_CONTEXT_CHARACTERS = 60
_FEWEST_FOR_A_HABIT = 3


def sentences(results: Sections, name: str) -> Iterator[str]:
    """Yields the damage of the head `name`, its habit if it has one, and its best passages."""
    assert results.ablation and results.explanations
    explanation = results.explanations[name]
    unit = results.ablation.metric.unit
    yield one_head_sentence(results, results.ablation, name)
    if explanation.beyond_mean:
        yield (
            f"Where zeroing does most harm, {name} mostly draws on the first position, as idle "
            "heads do. The model may miss only the head's constant output there, so the passages "
            "below are measured with the head replaced by its mean."
        )
    passages = explanation.beyond_mean or explanation.examples
    yield from _habit(name, passages)
    for passage in passages[:_N_PASSAGES]:
        yield _passage_sentence(f"{name} helps", passage, unit)
    if explanation.n_scored >= 100 and math.isfinite(explanation.concentration):
        yield Detail(
            f"Of all the harm that removing {name} does to {explanation.n_scored:,} predictions, "
            f"{percent(explanation.concentration)} falls on the worst 1% of those predictions."
        )
    # The passages in `hurts` were not measured with the mean, as the sentence above would claim.
    if explanation.hurts and not explanation.beyond_mean:
        yield _passage_sentence(f"{name} hurts", explanation.hurts[0], unit)


def _habit(name: str, passages: Sequence[Passage]) -> Iterator[str]:
    """Says what the head draws on, if that is of one kind in at least half of the passages."""
    kinds = Counter(kind for kind in map(_kind_of_source, passages) if kind)
    if not kinds:
        return
    kind, n_passages = kinds.most_common(1)[0]
    if n_passages >= max(len(passages) / 2, _FEWEST_FOR_A_HABIT):
        yield (
            f"In {n_passages} of the {len(passages)} passages where {name} matters most, the head "
            f"draws on {kind}."
        )


def _kind_of_source(passage: Passage) -> str | None:
    """Returns how the token that the head draws on relates to the present one, if it does."""
    if passage.source is None or passage.damages is None:
        return None
    source = passage.source - passage.start
    present = passage.position - passage.start
    tokens = [token.strip() for token in passage.tokens]
    if source == present:
        return "the present token"
    if source == present - 1:
        return "the token just before"
    if source > 0 and tokens[source - 1] == tokens[present]:
        return "the token after an earlier copy of the present one"
    if tokens[source] == tokens[present]:
        return "an earlier copy of the present token"
    if tokens[source] == passage.target.strip():
        return "an earlier copy of the token to predict"
    if passage.source == 0:
        return "the first position"
    return None


def _passage_sentence(opening: str, passage: Passage, unit: str) -> str:
    """Completes an `opening` such as "L5H1 helps" with how much, where and how."""
    text = f"example {passage.example}"
    if passage.context:
        text = quoted(last_characters(passage.context, _N_CONTEXT_CHARACTERS))
    where = f"on {text}"
    if passage.target:
        where = f"in predicting {quoted(passage.target)} from {text}"
    sentence = f"{opening} by {with_unit(number(abs(passage.delta)), unit)} {where}."

    actions = []
    if passage.rests_on_first_position:
        actions.append("draws on the first position")
    elif passage.source_token is not None:
        actions.append(f"draws on {quoted(passage.source_token)}")
    if passage.promotes:
        actions.append(f"adds most probability to {quoted(passage.promotes[0])}")
    if actions:
        sentence += f" There the head {' and '.join(actions)}."
    return sentence
