"""From a finished draft to a new model, its files, and the figures measured on those."""

import math
from dataclasses import replace

from headgauge.engine.scoring.metrics import is_distance
from headgauge.files import write_text
from headgauge.heads import head_names
from headgauge.models.attached.model import Attached
from headgauge.models.layout.mlps import named_blocks
from headgauge.models.loading.saving import source_bytes
from headgauge.pruning.calibrating.splits import Calibration
from headgauge.pruning.constraints import Outlook
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.comparing import before_and_after, on_own_text, sizes, timed
from headgauge.pruning.goal import Goal
from headgauge.pruning.plan import Choice
from headgauge.pruning.shipping.folder import Destination, shipped
from headgauge.pruning.shipping.surgery import pruned_copy
from headgauge.pruning.speed import Stopwatch
from headgauge.pruning.units import Units
from headgauge.report.card import model_card
from headgauge.results.pruning import Pruning


def make_pruned(
    choice: Choice,
    goal: Goal,
    outlook: Outlook,
    calibration: Calibration | None,
    destination: Destination | None,
) -> tuple[Attached, Pruning]:
    """A model that is saved is measured as read back. Any other shares tensors with its source."""
    source = choice.draft.model
    new, record = pruned_copy(choice.draft, outlook.cut, stock=goal.stock)

    def described(new: Attached, n_bytes: int | None = None) -> Pruning:
        found = _unmeasured(choice, goal, new)
        if calibration and outlook.stopwatch:
            found = _measured(found, source, new, calibration, outlook.stopwatch)
        if outlook.mlps:
            found = _with_neurons(found, source, cut="mlp" in outlook.cut)
        before = replace(found.before, file_bytes=source_bytes(source.module))
        return replace(found, before=before, after=replace(found.after, file_bytes=n_bytes))

    if destination is None:
        return new, described(new)
    with shipped(source, new, record, destination) as ship:
        pruning = replace(
            described(ship.model, ship.n_bytes),
            saved_to=str(destination.folder),
            onnx_error=ship.onnx_error,
            load_lines=ship.load_lines,
        )
        task = (calibration.evaluation if calibration else source).spec.task.name
        write_text(ship.draft / "README.md", model_card(source.name, task, source.layers, pruning))
    return ship.model, pruning


def _unmeasured(choice: Choice, goal: Goal, new: Attached) -> Pruning:
    source = choice.draft.model
    return Pruning(
        removed=head_names(source.layers, choice.draft.heads),
        removed_neurons=_removed_neurons(choice.draft),
        method=goal.method if goal.heads is None else "listed",
        metric="loss",
        before=sizes(source),
        after=sizes(new),
        loss_increase_low=math.nan,
        loss_increase_high=math.nan,
        curve=choice.curve,
        repaired=tuple(Units.at(source, point).name for point in choice.repaired),
        keep_shape=goal.keep_shape,
        stock=goal.stock,
        evaluation="no data",
        speedup_wanted=goal.speedup,
    )


def _measured(
    found: Pruning, source: Attached, new: Attached, calibration: Calibration, stopwatch: Stopwatch
) -> Pruning:
    data, samples, metric = calibration.evaluation, calibration.own_text, calibration.metrics[0]
    change = before_and_after(source, new, data, calibration.metrics)
    change, (slow, speedup, fast) = timed(source, new, stopwatch, change)
    from_intact = is_distance(metric, data)
    # The choice makes a loss of every metric, and the results hold the metric itself.
    sign = -1 if calibration.curve_metric.info.higher_is_better else 1
    return replace(
        found,
        metric=metric.info.name,
        higher_is_better=metric.info.higher_is_better,
        from_intact=from_intact,
        before=replace(change.before, loss=0.0) if from_intact else change.before,
        after=change.after,
        loss_increase_low=change.interval[0],
        loss_increase_high=change.interval[1],
        curve=tuple(
            replace(point, loss=sign * point.loss, random_loss=sign * point.random_loss)
            for point in found.curve
        ),
        curve_metric=calibration.curve_metric.info.name,
        evaluation=data.info.description,
        speedup=float(speedup),
        speedup_low=float(slow),
        speedup_high=float(fast),
        own_text=on_own_text(source, new, samples, change, metric) if samples else None,
    )


def _with_neurons(found: Pruning, source: Attached, *, cut: bool) -> Pruning:
    blocks = named_blocks(source.module, source.sites)
    widths = {mlp.block: mlp.reader.n_in for mlp in source.mlps}
    total, gone = sum(widths.values()), sum(found.removed_neurons or ()) * cut
    return replace(
        found,
        blocks=tuple(name.removesuffix("MLP") for name, _ in blocks.values()),
        block_neurons=tuple(widths.get(block, 0) for block in blocks),
        before=replace(found.before, neurons=total),
        after=replace(found.after, neurons=total - gone),
    )


def _removed_neurons(draft: Draft) -> tuple[int, ...]:
    """For each block."""
    model = draft.model
    gone = {p: len(units) for p, units in draft.gone.items() if p.kind == "mlp"}
    counts = {model.mlps[point.layer].block: count for point, count in gone.items()}
    return tuple(counts.get(block, 0) for block in named_blocks(model.module, model.sites))
