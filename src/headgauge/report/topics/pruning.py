"""Writes the findings on what pruning did. The terminal, the page and the model card share them."""

from collections.abc import Iterator

from headgauge.report.pruning_figures import curve_metric_name, evaluation_metric_name, task_figures
from headgauge.report.words import (
    Detail,
    an_interval,
    capitalised,
    count,
    decimals,
    interval,
    number,
    paragraph,
    percent,
)
from headgauge.results.pruning import ModelFigures, OwnText, Pruning
from headgauge.tasks import Task

_CLOSE_ENOUGH = 0.95  # The share of the wanted speed-up that needs no warning.


def warnings(pruning: Pruning) -> Iterator[str]:
    """Warns of a model that fails its task, of narrow calibration text, and of a missed speed."""
    yield from map(str, pruning.doubts)
    own_text = pruning.own_text
    if own_text and own_text.narrow:
        rise = percent(own_text.perplexity_after / own_text.perplexity_before - 1)
        yield (
            "The pruned model has lost much more on broad text than on your data: on text that the "
            f"intact model wrote, perplexity rises by {rise}. If the model is to read other kinds "
            "of text, prune with a mixture of those kinds as data, or with no data."
        )
    wanted, reached = pruning.speedup_wanted, pruning.speedup
    if not wanted or not reached:
        return
    if reached < _CLOSE_ENOUGH * wanted and (pruning.speedup_high or 0) < wanted:
        yield (
            f"The speed-up of {reached:.2f} falls short of the {wanted:g} that was asked for. "
            "Other work on the machine can disturb the timings that guide pruning. Run again when "
            "the machine is idle, or ask for a larger speed-up."
        )


def sentences(pruning: Pruning, task: Task) -> Iterator[str]:
    """Says what was removed, what that did to quality and speed, and what form the model has."""
    yield _removal(pruning)
    if pruning.measured:
        yield _quality(pruning, task)
        if pruning.own_text:
            yield _quality_on_own_text(pruning.own_text)
        yield _speed(pruning)
        yield Detail(paragraph([_refitting(pruning), _against_random(pruning, task)]))
    else:
        yield "There was no data, so nothing was measured: neither quality nor speed."
    if pruning.stock:
        yield "The pruned model has shapes that an ordinary config of its family can describe."
    if pruning.onnx_error is not None:
        yield f"The output of model.onnx is within {pruning.onnx_error:.0e} of PyTorch's."


def _removal(pruning: Pruning) -> str:
    before = pruning.before
    n_neurons = sum(pruning.removed_neurons or ())
    amounts = []
    if pruning.removed or not n_neurons:
        amounts.append(f"{len(pruning.removed)} of {before.heads} heads")
    if n_neurons:
        amounts.append(f"{n_neurons:,} of {before.neurons or 0:,} MLP neurons")
    units = " and ".join(amounts)
    if pruning.keep_shape:
        return f"Pruning zeroed {units} (method: {pruning.method}). The model keeps its shape."
    saved = 1 - pruning.after.parameters / before.parameters
    change = f"{percent(saved, 1)} fewer parameters"
    if saved < 0:
        change = f"{percent(-saved, 1)} more parameters, since layers no longer share weights"
    return f"Pruning removed {units} (method: {pruning.method}). The model has {change}."


def _quality(pruning: Pruning, task: Task) -> str:
    parts = [f"The model was judged on {pruning.evaluation}."]
    changes = [
        f"{figure.name} went from {figure.before} to {figure.after}"
        for figure in task_figures(pruning, task)
    ]
    if changes:
        parts.append(f"{capitalised('; '.join(changes))}.")

    name = evaluation_metric_name(pruning, task)
    low, high = pruning.loss_increase_low, pruning.loss_increase_high
    places = decimals(low, high)
    before, after = number(pruning.before.loss, places), number(pruning.after.loss, places)
    if pruning.is_distance:
        parts.append(f"The {name} from the intact model is {after} ({interval(low, high)}).")
    else:
        if pruning.higher_is_better:
            name += ", of which more is better,"
        parts.append(
            f"The {name} went from {before} to {after} (the change has {an_interval(low, high)})."
        )
    return paragraph(parts)


def _quality_on_own_text(own_text: OwnText) -> str:
    rise = interval(own_text.loss_increase_low, own_text.loss_increase_high, "nats")
    return (
        f"The model was also judged on {own_text.description}. On that text, perplexity went from "
        f"{own_text.perplexity_before:,.2f} to {own_text.perplexity_after:,.2f}, and the rise in "
        f"loss per token ({rise}) estimates the KL distance from the intact model."
    )


def _speed(pruning: Pruning) -> str:
    if pruning.speedup is None:  # Older files have only the two times.
        share = percent(pruning.after.latency_seconds / pruning.before.latency_seconds)
        return f"A forward pass takes {share} of the time that it took before."
    wanted = f", and {pruning.speedup_wanted:g} was asked for" if pruning.speedup_wanted else ""
    return (
        f"A forward pass is {pruning.speedup:.2f} times as fast as before"
        f"{_timing_conditions(pruning.after)}. The middle half of the timings gave speed-ups of "
        f"{pruning.speedup_low:.2f} to {pruning.speedup_high:.2f}{wanted}."
    )


def _timing_conditions(model: ModelFigures) -> str:
    if model.latency_batch is None:
        return ""
    device = model.latency_device
    if device == "cpu":
        device = f"{count(model.latency_threads or 1, 'thread')} of the CPU"
    if model.latency_dtype:
        device = f"{device} in {model.latency_dtype}"
    return f", for a batch of {model.latency_batch} × {model.latency_length} positions, on {device}"


def _refitting(pruning: Pruning) -> str:
    if not pruning.repaired:
        return "No layer keeps refitted weights to make up for what was removed."
    return (
        "Refitting the remaining weights, to make up for what was removed, helped in "
        f"{count(len(pruning.repaired), 'linear layer')} and was kept there."
    )


def _against_random(pruning: Pruning, task: Task) -> str:
    if not pruning.curve:
        return ""
    units = "heads"
    if any(pruning.removed_neurons or ()):
        units = "heads and neurons" if pruning.removed else "neurons"
    last = pruning.curve[-1]
    name = curve_metric_name(pruning, task)
    return (
        "On a held-out part of the calibration data, which is the data that guides pruning, the "
        f"{name} is {number(last.loss)}. With as many random {units} masked instead, the {name} is "
        f"{number(last.random_loss)}."
    )
