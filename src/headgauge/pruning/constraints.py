"""What a goal comes to on one model. All that can be refused is refused here, before the work."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from headgauge.data.dataset import Dataset
from headgauge.engine.observing.heads import reached_layers
from headgauge.errors import HeadgaugeError, Unsupported
from headgauge.heads import Head, all_heads, head_names
from headgauge.models.attached.model import Attached, Point
from headgauge.models.surgery import stock
from headgauge.pruning.choosing.allocation import size
from headgauge.pruning.choosing.baselines import random_scores
from headgauge.pruning.choosing.costs import Grouping, by_scores
from headgauge.pruning.draft import Draft, Removal
from headgauge.pruning.goal import Goal
from headgauge.pruning.shipping.surgery import check_cut, parameters_saved
from headgauge.pruning.speed import Stopwatch, unit_savings
from headgauge.pruning.units import Units, neurons_at_once
from headgauge.spelling import option


@dataclass(frozen=True, kw_only=True, eq=False)
class Outlook:
    heads: Sequence[Head]  # Those on offer.
    mlps: Sequence[Point]
    n_heads: int  # How many are to go, at most.
    n_neurons: int
    grouping: Grouping
    stops: Sequence[int]  # How many heads each layer may lose, if the config is to state it.
    cut: Collection[str]  # The kinds of unit that are cut out. Any other is zeroed.
    stopwatch: Stopwatch | None  # None without data.
    savings: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    forecast: str = ""


def look_ahead(model: Attached, data: Dataset | None, goal: Goal) -> Outlook:
    """Try the cut, on the listed heads or on a random valid choice, and time it if need be."""
    stopwatch = Stopwatch.like(data, goal.latency_shape) if data else None
    reached = reached_layers(model, data.batch([0]).inputs if data else model.example)
    mlps, notes = _mlps_on_offer(model, goal, reached)
    heads = [head for head in all_heads(model.layers) if head.layer in reached and goal.takes_heads]
    if idle := [head for head in goal.listed(model) if head not in heads]:
        raise HeadgaugeError(
            f"This data does not pass through {head_names(model.layers, idle)[0]}."
        )
    n_heads = len(goal.listed(model)) or round((goal.fraction or 1) * len(heads))
    grouping, stops = Grouping(even=not goal.keep_shape), list[int]()
    try:
        if goal.stock and heads:
            grouping, stops = _stock_heads(model, goal, reached)
            n_heads = stops[-1] * len(reached)
        trial = _trial_heads(model, goal, heads, n_heads, grouping, stops)
        if trial and grouping.even:
            check_cut(Draft(model, trial))
    except Unsupported as reason:
        if not mlps:
            raise
        masked = not (goal.speedup or goal.stock)
        notes.append(f"{reason} So {'heads are zeroed, and ' * masked}only neurons are cut.")
        grouping, stops, trial = Grouping(even=False), [], {}
        heads, n_heads = (heads, n_heads) if masked else ([], 0)

    counts = {point: Units.at(model, point).count for point in mlps}
    n_neurons = round((goal.mlp_fraction or 0) * sum(counts.values()))
    neurons = {
        point: range(min(round((goal.mlp_fraction or 1) * count), count - neurons_at_once(count)))
        for point, count in counts.items()
    }
    if goal.mlp_fraction and not n_neurons and mlps:
        raise HeadgaugeError(f"That fraction of {sum(counts.values())} neurons would remove none.")
    if neurons and not goal.keep_shape:
        check_cut(Draft(model, neurons))

    savings: Mapping[str, float] = {}
    if goal.speedup and stopwatch:
        most = Draft(model).without(heads).gone if not stops else trial
        savings = unit_savings(model, stopwatch, {**most, **neurons}, goal.speedup)
        forecast = f"Speed is measured on {stopwatch}."
    elif goal.keep_shape:
        forecast = ""
        notes.append(
            f"{option('keep_shape', True)} zeroes and cuts nothing, so it saves no space and no "
            "time."
        )
    else:
        share = parameters_saved(Draft(model, {**trial, **neurons}))
        gone = [
            f"{n:,} {what}" for n, what in ((size(trial), "heads"), (n_neurons, "neurons")) if n
        ]
        verb = "will save" if goal.max_increase is None else "would save"
        forecast = f"Removing {' and '.join(gone)} {verb} about {share:.1%} of the parameters."
    return Outlook(
        heads=heads,
        mlps=mlps,
        n_heads=n_heads,
        n_neurons=n_neurons,
        grouping=grouping,
        stops=stops,
        cut=["z"] * grouping.even + ["mlp"] * (not goal.keep_shape),
        stopwatch=stopwatch,
        savings=savings,
        notes=notes,
        forecast=forecast,
    )


def _mlps_on_offer(
    model: Attached, goal: Goal, reached: Sequence[int]
) -> tuple[list[Point], list[str]]:
    if not goal.takes_neurons:
        return [], []
    stacks = {model.sites[layer].architecture.stack for layer in reached}
    mlps = {i: mlp for i, mlp in enumerate(model.mlps) if mlp.site.architecture.stack in stacks}
    for mlp in mlps.values():
        for projection in (mlp.reader, *(rows.projection for rows in mlp.writers)):
            projection.require_plain()
    blocks = {model.sites[layer].block for layer in reached}
    lacking = len(blocks - {mlp.block for mlp in mlps.values()})
    note = (
        f"In {lacking} of {len(blocks)} blocks no plain or gated MLP was proved, as in a mixture "
        "of experts, so they keep their neurons."
    )
    if not mlps and not goal.takes_heads:
        raise Unsupported(f"{note} Remove heads instead, with {option('fraction')}.")
    if goal.stock and mlps:
        stock.check_neurons(model, list(mlps.values()))
    return [Point(i, "mlp") for i in mlps], [note] * bool(lacking)


def _stock_heads(model: Attached, goal: Goal, reached: Sequence[int]) -> tuple[Grouping, list[int]]:
    """The valid moves, and the numbers of heads that each layer may lose, the wanted one last."""
    site = model.sites[reached[0]]
    count, shapes = len(site.heads), stock.head_shapes(model)
    if goal.speedup:  # Its shapes must grow out of one another.
        shared = len(site.kv_heads) if len(site.kv_heads) < count else None
        stops = sorted(count - n for n, kv_heads in shapes.items() if kv_heads == (shared or n))
        if not stops:
            raise Unsupported("The config can state no fewer heads with these key-value heads.")
        return Grouping(even=True, kv_heads=shared or 0), stops
    if listed := goal.listed(model):
        stock.check_heads(model, listed)
        return Grouping(even=True), [len(listed) // len(reached)]
    left = count - round((goal.fraction or 0) * count)
    if left not in shapes:
        near = min(shapes, key=lambda n: abs(n - count * (1 - (goal.fraction or 0))))
        raise HeadgaugeError(
            f"An ordinary config of this family cannot state {left} of its {count} heads in a "
            f"layer. The nearest is {near}: {option('fraction', round(1 - near / count, 3))}."
        )
    return Grouping(even=True, kv_heads=shapes[left]), [count - left]


def _trial_heads(
    model: Attached,
    goal: Goal,
    heads: Sequence[Head],
    count: int,
    grouping: Grouping,
    stops: Sequence[int],
) -> Removal:
    trial, scores = goal.listed(model), random_scores(heads, 0)
    if stops and not trial:
        for layer in {head.layer for head in heads}:
            own = {head: score for head, score in scores.items() if head.layer == layer}
            trial += [head for move in by_scores(model, own, stops[-1], grouping) for head in move]
    elif not trial:
        wanted = count if count < len(heads) else len(heads) // 2
        trial = [head for move in by_scores(model, scores, wanted, grouping) for head in move]
    if heads and not trial:
        raise HeadgaugeError(f"That fraction of {len(heads)} heads is too small to remove any.")
    return Draft(model).without(trial).gone
