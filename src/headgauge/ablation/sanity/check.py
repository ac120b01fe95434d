"""The sanity check of an engine's model on its data: at most one intact pass over a sample."""

from dataclasses import replace

import numpy as np

from headgauge.ablation.sanity import labels, language
from headgauge.ablation.sanity.predictions import predict
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import scored_task
from headgauge.results.sanity import Doubt, Sanity
from headgauge.tasks import Targets

_MOST_EXAMPLES = 256
_FEWEST_EXAMPLES = 4
_ENOUGH_POSITIONS = 2048


def check_sanity(engine: Engine) -> Sanity | None:
    """None where the data says nothing of what the model should give."""
    data, spec = engine.data, engine.data.spec
    if spec.task.targets in (Targets.NONE, Targets.UNKNOWN) or not data.n_scored.get(MAIN):
        return None
    if data.get(0).targets is None:
        return None
    task = scored_task(data)
    if (found := predict(engine, data, _sample(data), task)) is None:
        return None
    if task.targets is Targets.NUMBERS:
        return labels.judge_numbers(found)
    if task.targets is Targets.SPAN:
        return labels.judge_spans(found)
    if not spec.task.predicts_tokens:
        return labels.judge_classes(found, spec, task)
    if len(found.lead):
        sanity = language.judge_leads(found)
    elif data.answers:
        sanity = language.judge_answers(found, spec.tokenizer)
    else:
        sanity = language.judge_text(found)
    spacing = _spacing(engine)  # It comes first, since it would explain the other doubts.
    return replace(sanity, doubts=(spacing, *sanity.doubts)) if spacing else sanity


def _sample(data: Dataset) -> list[int]:
    """Drawn at random, since data is often sorted by its label."""
    enough = round(_ENOUGH_POSITIONS * data.size / data.n_scored[MAIN])
    count = min(max(enough, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
    return sorted(np.random.default_rng(0).permutation(data.size)[:count].tolist())


def _spacing(engine: Engine) -> Doubt | None:
    if engine.data.other_spacing is None:
        return None
    both = engine.data, engine.data.other_spacing()
    ids, spec = range(both[1].size), engine.data.spec
    own, other = (predict(engine, data, ids, spec.task) for data in both)
    spaces = [
        sum(spec.tokenizer.decode(data.get(i).targets).count(" ") for i in ids) for data in both
    ]
    if own is None or other is None or spaces[0] == spaces[1]:
        return None
    return language.spacing_doubt(own, other, spaced=spaces[0] > spaces[1])
