"""Pruning beside Torch-Pruning and a random choice, at the same measured speed.

    python benchmarks/pruning.py MODEL CALIBRATION EVALUATION [--torch-pruning] --speedup 2

Any further options go to `headgauge prune`. The rivals are offered the kinds of unit that it
removed. Where those are heads alone, which hardly change the speed, they remove as many.
"""

import argparse
import math
import statistics
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import scipy.stats
import torch
from common import conditions, measured_command
from headgauge.pruning.speed import Stopwatch
from torch.nn import functional

import headgauge as hg
from headgauge.data.dataset import DataOptions
from headgauge.data.read import read_data
from headgauge.heads import Head
from headgauge.models.attached.points import Point
from headgauge.pruning.choosing import allocation
from headgauge.pruning.choosing.costs import Grouping, by_scores
from headgauge.pruning.draft import Draft
from headgauge.pruning.shipping.surgery import cutting
from headgauge.pruning.units import Units, neurons_at_once


def batches(data):
    return map(data.batch, data.plan(1024))


def spearman(model, path):
    """Of a table with two sentences and a score in each row."""
    table = pandas.read_csv(path)
    texts = table.select_dtypes(exclude="number").to_numpy()
    data = read_data(list(texts.flatten()), model.spec, DataOptions())
    vectors = {i: v for b in batches(data) for i, v in zip(b.ids, model.run(b.inputs), strict=True)}
    pairs = torch.stack([vectors[i] for i in range(data.size)]).view(len(table), 2, -1)
    cosines = functional.cosine_similarity(pairs[:, 0], pairs[:, 1])
    return f"{scipy.stats.spearmanr(cosines, table.select_dtypes('number').iloc[:, 0])[0]:.4f}"


def quality(model, path, options):
    """Perplexity, a classifier's accuracy, or an embedding's Spearman correlation."""
    if model.spec.task.name == "embed":
        return spearman(model, path)
    data = read_data(path, model.spec, options)
    total, classifies = 0.0, data.spec.task.name == "classify"
    for batch in batches(data):
        scored = batch.masks["main"]
        logits, targets = model.run(batch.inputs)[scored], batch.targets[scored]
        right = (logits.argmax(1) == targets).sum()
        total += float(
            right if classifies else functional.cross_entropy(logits, targets, reduction="sum")
        )
    mean = total / data.n_scored["main"]
    return f"{mean:.1%}" if classifies else f"{math.exp(mean):.2f}"


def torch_pruning_scores(model, data, points):
    """Its Taylor importance of each unit, or without labels its magnitude importance.

    Its dependency graph cannot follow every attention, so the groups are given to it, on copies
    of the weights and their gradients as plain linear layers.
    """
    import torch_pruning as tp

    labelled = data.get(0).targets is not None
    for batch in map(data.batch, data.plan(512) if labelled else ()):
        scored = batch.masks["main"]
        logits = model.run(batch.inputs)[scored]
        functional.cross_entropy(logits, batch.targets[scored], reduction="sum").backward()

    def member(projection, rows, handler):
        weight, layer = projection.module.weight, torch.nn.Linear(1, 1, bias=False)
        turned = (lambda t: t.T) if projection.transposed else (lambda t: t)
        layer.weight = torch.nn.Parameter(turned(weight.detach()))
        layer.weight.grad = turned(weight.grad) if labelled else None
        node = tp.dependency.Node(layer, None)
        return tp.dependency.Dependency(handler, handler, node, node), rows.flatten().tolist()

    importance = tp.importance.TaylorImportance if labelled else tp.importance.MagnitudeImportance
    scores = {}
    for point in points:
        units, at = Units.at(model, point), point.layer
        writers = model.mlps[at].writers if point.kind == "mlp" else model.sites[at].rows.values()
        group, columns = tp.dependency.Group(), torch.arange(units.reader.n_in)
        members = [member(r.projection, r.index, tp.prune_linear_out_channels) for r in writers]
        members.append(member(units.reader, columns, tp.prune_linear_in_channels))
        for dependency, rows in members:
            group.add_dep(dependency, rows)
            group[-1].root_idxs = columns.tolist()
        scores[point] = importance()(group).view(units.count, -1).mean(1)
    model.module.zero_grad()
    return scores


def lowest(model, scores, share):
    """This share of the heads and of the neurons, each ranked over all layers."""
    of_heads = {
        Head(point.layer, head): float(score)
        for point, own in allocation.of_kind(scores, "z").items()
        for head, score in enumerate(own)
    }
    moves = by_scores(model, of_heads, round(share * len(of_heads)), Grouping(even=True))
    tracks, count = [], 0
    for point, own in allocation.of_kind(scores, "mlp").items():
        tiles, count = own.argsort().split(neurons_at_once(len(own)))[:-1], count + len(own)
        tracks.append([(float(own[at].sum()), {point: at.tolist()}) for at in tiles])
    neurons = allocation.nearest(allocation.cheapest_first(tracks), round(share * count))
    return Draft(model).without(head for move in moves for head in move).without(neurons)


def speedups(stopwatch, original, others, repeats=1):
    """As (turn, other)."""
    timed = [partial(nullcontext, original), *others]
    seconds = np.concatenate([stopwatch.seconds(timed) for _ in range(repeats)])
    return seconds[:, :1] / seconds[:, 1:]


def as_fast(model, scores, stopwatch, wanted):
    """The time is nearly linear in the share removed, so a few secant steps find it."""
    share, estimates = 1 - 1 / wanted, []
    for _ in range(4):
        cut = partial(cutting, lowest(model, scores, share))
        saved = 1 - 1 / np.median(speedups(stopwatch, model, [cut]))
        estimates.append(share := min(share * (1 - 1 / wanted) / max(saved, 0.01), 0.99))
    return lowest(model, scores, statistics.median(estimates[1:]))


def pruned_by_command(given, options, scratch):
    files = "--data", given.calibration, "--eval-data", given.evaluation, "--save", scratch / "cut"
    seconds, memory, _ = measured_command(
        "prune", given.model, *files, *options, out=scratch / "out"
    )
    print(f"The command took {seconds:.0f} s and {memory:.2f} GB.")
    return scratch / "cut"


def sizes(model):
    heads, neurons = (sum(len(s.heads) for s in model.sites), [m.reader.n_in for m in model.mlps])
    return heads, sum(neurons)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("model", "calibration", "evaluation"):
        parser.add_argument(name)
    parser.add_argument("--torch-pruning", action="store_true")
    parser.add_argument("--folder", help="A model that is already pruned")
    parser.add_argument("--also", action="append", default=[], help="More data to score on")
    given, options = parser.parse_known_args()
    print(f"{given.model}; {conditions()}")
    with tempfile.TemporaryDirectory() as scratch:
        ours = hg.attach(given.folder or pruned_by_command(given, options, Path(scratch)))
    model = hg.attach(given.model)
    windows = DataOptions(
        seq_len=256 if model.spec.task.name == "causal" else None, text_windows=16
    )
    calibration = read_data(given.calibration, model.spec, windows)
    stopwatch = Stopwatch.like(calibration, None)
    (heads, neurons), (heads_left, neurons_left) = sizes(model), sizes(ours)
    points = [Point(i) for i in range(len(model.sites)) if heads_left < heads]
    points += [Point(i, "mlp") for i in range(len(model.mlps)) if neurons_left < neurons]
    rivals = {"random": {p: torch.rand(Units.at(model, p).count) for p in points}}
    if given.torch_pruning:
        rivals["Torch-Pruning"] = torch_pruning_scores(model, calibration, points)

    models = {"headgauge": partial(nullcontext, ours)}
    wanted = np.median(speedups(stopwatch, model, models.values(), 2))
    for name, scores in rivals.items():
        draft = lowest(model, scores, 1 - heads_left / heads)
        draft = as_fast(model, scores, stopwatch, wanted) if neurons_left < neurons else draft
        models[name] = partial(cutting, draft)
    quartiles = np.percentile(speedups(stopwatch, model, models.values(), 4), [25, 50, 75], axis=0)
    print(f"Speed on {stopwatch}, as the median and its quartiles")
    rows = zip(models.items(), quartiles.T, strict=True)
    for (name, context), (low, middle, high) in [
        (("intact", partial(nullcontext, model)), (1, 1, 1)),
        *rows,
    ]:
        with context() as own, own.evaluating():
            scores = [quality(own, path, windows) for path in (given.evaluation, *given.also)]
            size = sum(parameter.numel() for parameter in own.module.parameters())
        speed = f"{middle:.2f}x ({low:.2f}-{high:.2f})"
        print(name, speed, f"{size / 1e6:.1f}M", *scores, sep="\t", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
