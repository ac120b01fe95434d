"""Runs the intact model on a sample of the data, and passes its predictions to the right judge."""

from dataclasses import replace

from headgauge.ablation.sanity import labels, language
from headgauge.ablation.sanity.predictions import Predictions, predict
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset
from headgauge.data.examples.templates import has_template
from headgauge.data.sampling import take_ids
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import scored_task
from headgauge.progress import say
from headgauge.results.sanity import Doubt, Sanity
from headgauge.tasks import Targets

_MOST_EXAMPLES = 256
_FEWEST_EXAMPLES = 4
_ENOUGH_POSITIONS = 2048
_POSITIONS_AT_FIRST = 256  # Of running text, on which a trained model leaves no doubt.
_JUDGES = {Targets.NUMBERS: labels.judge_numbers, Targets.SPAN: labels.judge_spans}


def check_sanity_aloud(engine: Engine, data: Dataset | None = None) -> Sanity | None:
    """Prints each doubt at once, so that a long run on the wrong data can be stopped."""
    sanity = check_sanity(engine, data)
    for doubt in sanity.doubts if sanity else ():
        say(f"Beware: {doubt}")
    return sanity


def check_sanity(engine: Engine, data: Dataset | None = None) -> Sanity | None:
    """Compares the intact model with guesses on `data`, by default the engine's own.

    Returns None if the data has no targets.
    """
    data = data or engine.data
    spec = data.spec
    if spec.task.targets in (Targets.NONE, Targets.UNKNOWN) or not data.n_scored.get(MAIN):
        return None
    if data.get(0).targets is None:
        return None
    task = scored_task(data)
    if spec.task.predicts_tokens and not data.answers:
        first_look = predict(engine, data, _sample_ids(data, _POSITIONS_AT_FIRST), task)
        if first_look is not None and language.clearly_reads_text(first_look):
            return _judge_language_model(engine, data, first_look)
    predictions = predict(engine, data, _sample_ids(data, _ENOUGH_POSITIONS), task)
    if predictions is None:
        return None
    if task.targets in _JUDGES:
        return _JUDGES[task.targets](predictions)
    if spec.task.predicts_tokens:
        return _judge_language_model(engine, data, predictions)
    return labels.judge_classes(predictions, spec, task)


def _sample_ids(data: Dataset, n_positions: int) -> list[int]:
    n_enough = round(n_positions * data.size / data.n_scored[MAIN])
    n_examples = min(max(n_enough, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
    return take_ids(data.size, n_examples, seed=0)


def _judge_language_model(engine: Engine, data: Dataset, predictions: Predictions) -> Sanity:
    if len(predictions.logit_diff):
        sanity = language.judge_distractors(predictions)
    elif data.answers:
        sanity = language.judge_answers(predictions, data.spec.tokenizer)
    else:
        sanity = language.judge_text(predictions)
    if data.are_plain_prompts and has_template(data.spec):
        sanity = replace(sanity, doubts=tuple(map(language.advising_chats, sanity.doubts)))
    spacing = _check_spacing(engine, data)
    if spacing is None:
        return sanity
    # It comes first, since it would explain the other doubts.
    return replace(sanity, doubts=(spacing, *sanity.doubts))


def _check_spacing(engine: Engine, data: Dataset) -> Doubt | None:
    """Scores the first rows again, with the space before each answer added or taken away."""
    if data.other_spacing is None:
        return None
    respaced_data = data.other_spacing()
    ids = range(respaced_data.size)

    def count_spaces(rows: Dataset) -> int:
        return sum(data.spec.tokenizer.decode(rows.get(i).targets).count(" ") for i in ids)

    as_read = predict(engine, data, ids, data.spec.task)
    respaced = predict(engine, respaced_data, ids, data.spec.task)
    extra_spaces = count_spaces(data) - count_spaces(respaced_data)
    if as_read is None or respaced is None or extra_spaces == 0:
        return None
    return language.spacing_doubt(as_read, respaced, read_with_space=extra_spaces > 0)
