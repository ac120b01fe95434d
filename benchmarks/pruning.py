"""Compares pruning with Torch-Pruning and with a random choice, at the same measured speed.

    python benchmarks/pruning.py MODEL CALIBRATION EVALUATION [--torch-pruning] --speedup 2

Any further options go to `headgauge prune`. The rivals may remove the kinds of unit that it
removed. If those are heads alone, which hardly change the speed, the rivals remove as many heads.

With `--blocks-alone`, a rival drops whole blocks and nothing else, and gets the same repair and
`--distill`. It drops the most that leave it no faster. With `--eight-bits`, the intact and the
pruned model are also quantised, and timed in onnxruntime against the intact float32 file.
"""

import argparse
import math
import statistics
import tempfile
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import scipy.stats
import torch
from common import conditions, measure_command
from pruning_rivals import blocks_alone, random_scores, torch_pruning_scores, without_lowest
from torch.nn import functional

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.models.attached.points import Point
from headgauge.models.loading.shipping import exported
from headgauge.pruning.blocks import most_blocks, removable_blocks
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.stopwatch import Stopwatch
from headgauge.pruning.shipping.surgery import cutting
from headgauge.pruning.units import joined
from headgauge.results.pruning import ONNX, ONNX_INT8
from headgauge.tasks import Targets

WINDOW_LENGTH, N_WINDOWS = 256, 16  # Of running text.


def batches(data):
    return map(data.batch, data.plan(1024))


def quality(model, path, options):
    """Returns as text a perplexity, a classifier's accuracy, or an embedding's correlation.

    Each comes from plain forward passes, and not from the figures that `prune` reports.
    """
    if model.spec.task.targets is Targets.NONE:
        return f"{spearman(model, path):.4f}"
    data = read_data(path, model.spec, options)
    n_right, summed_loss = 0, 0.0
    for batch in batches(data):
        is_scored = batch.masks["main"]
        logits, targets = model.run(batch.inputs)[is_scored], batch.targets[is_scored]
        n_right += (logits.argmax(1) == targets).sum().item()
        summed_loss += functional.cross_entropy(logits, targets, reduction="sum").item()
    n_scored = data.n_scored["main"]
    if data.spec.task.targets is Targets.CLASS:
        return f"{n_right / n_scored:.1%}"
    return f"{math.exp(summed_loss / n_scored):.2f}"


def spearman(model, path):
    """Correlates cosines with scores, on a table with two sentences and a score in each row."""
    table = pandas.read_csv(path)
    sentences = table.select_dtypes(exclude="number").to_numpy().flatten()
    scores = table.select_dtypes("number").iloc[:, 0]
    data = read_data(list(sentences), model.spec, DataOptions())
    embeddings = {}
    for batch in batches(data):
        embeddings.update(zip(batch.ids, model.run(batch.inputs), strict=True))
    pairs = torch.stack([embeddings[i] for i in range(data.size)]).view(len(table), 2, -1)
    cosines = functional.cosine_similarity(pairs[:, 0], pairs[:, 1])
    return scipy.stats.spearmanr(cosines, scores).statistic


def speedups(stopwatch, intact, openers, n_repeats=1):
    """Returns how many times as fast as `intact` each model runs, as an array (turn, model).

    Each of the `openers` opens a context that yields a model.
    """
    all_openers = [partial(nullcontext, intact), *openers]
    seconds = np.concatenate([stopwatch.seconds(all_openers) for _ in range(n_repeats)])
    return seconds[:, :1] / seconds[:, 1:]


def share_for_speedup(model, scores, stopwatch, speedup):
    """Returns the share of the lowest-scored units that must go for this speed-up.

    The time saved is nearly proportional to that share, so a few corrections find it.
    """
    wanted_saving = 1 - 1 / speedup
    share = wanted_saving
    estimates = []
    for _ in range(4):
        opener = partial(cutting, without_lowest(model, scores, share))
        saving = 1 - 1 / np.median(speedups(stopwatch, model, [opener]))
        share = min(share * wanted_saving / max(saving, 0.01), 0.99)
        estimates.append(share)
    return statistics.median(estimates[1:])


def prune_by_command(arguments, prune_options, scratch):
    """Runs `headgauge prune`, prints what it took, and returns the folder that it saved."""
    folder = scratch / "pruned"
    files = "--data", arguments.calibration, "--eval-data", arguments.evaluation, "--save", folder
    if arguments.distill:
        prune_options = [*prune_options, "--distill", arguments.distill]
    seconds, gigabytes, _ = measure_command(
        "prune", arguments.model, *files, *prune_options, out=scratch / "out"
    )
    print(f"The command took {seconds:.0f} s and {gigabytes:.2f} GB.")
    return folder


def n_heads(model):
    return sum(len(site.heads) for site in model.sites)


def n_neurons(model):
    return sum(mlp.reader.n_in for mlp in model.mlps)


def rival_drafts(model, pruned, speedup, calibration, stopwatch, *, with_torch_pruning):
    """Returns each rival's counterpart of the `pruned` model, by the rival's name."""
    lost_neurons = n_neurons(pruned) < n_neurons(model)
    points = []
    if n_heads(pruned) < n_heads(model):
        points += [Point(layer, "z") for layer in range(len(model.sites))]
    if lost_neurons:
        points += [Point(layer, "mlp") for layer in range(len(model.mlps))]
    scores_by_rival = {"random": random_scores(model, points)}
    if with_torch_pruning:
        scores_by_rival["Torch-Pruning"] = torch_pruning_scores(model, points, calibration)

    drafts = {}
    for name, scores in scores_by_rival.items():
        if lost_neurons:
            share = share_for_speedup(model, scores, stopwatch, speedup)
        else:
            share = 1 - n_heads(pruned) / n_heads(model)
        drafts[name] = without_lowest(model, scores, share)
    return drafts


def speedup_of_blocks_alone(model, stopwatch, at_most):
    """Returns the largest speed-up, up to `at_most`, that some number of whole blocks gives."""
    removals = [b.removal for b in most_blocks(removable_blocks(model, range(len(model.sites))))]
    drafts = [Draft(model, joined(*removals[: n + 1])) for n in range(len(removals))]
    measured = np.median(speedups(stopwatch, model, [partial(cutting, d) for d in drafts]), axis=0)
    return max(measured[measured <= at_most], default=measured[0])


def print_eight_bits(models, stopwatch, paths, options):
    """Prints a row for each model's 8-bit file. The first model is the intact one."""
    with ExitStack() as stack:
        files = [stack.enter_context(exported(model, int8=True)) for model in models.values()]
        openers = [partial(nullcontext, of_model.opened(ONNX_INT8)) for of_model in files]
        measured = speedups(stopwatch, files[0].opened(ONNX), openers, n_repeats=4)
        for name, opener, column in zip(models, openers, measured.T, strict=True):
            print_row(f"{name}, 8 bits", opener, column, paths, options)


def print_row(name, opener, measured_speedups, paths, options):
    """Prints one model's speed-up, its number of parameters, and its quality on each file."""
    with opener() as model, model.evaluating():
        qualities = [quality(model, path, options) for path in paths]
        n_parameters = sum(parameter.numel() for parameter in model.module.parameters())
    low, median, high = np.percentile(measured_speedups, [25, 50, 75])
    speed = f"{median:.2f}x ({low:.2f}-{high:.2f})"
    print(name, speed, f"{n_parameters / 1e6:.1f}M", *qualities, sep="\t", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("model", "calibration", "evaluation"):
        parser.add_argument(name)
    for rival in ("--torch-pruning", "--blocks-alone", "--eight-bits"):
        parser.add_argument(rival, action="store_true")
    parser.add_argument("--distill", type=int)
    parser.add_argument("--folder", help="A model that is already pruned")
    parser.add_argument("--also", action="append", default=[], help="More data to score on")
    arguments, prune_options = parser.parse_known_args()
    torch.manual_seed(0)
    print(f"{arguments.model}; {conditions()}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or prune_by_command(arguments, prune_options, Path(scratch))
        pruned = hg.attach(folder)
    model = hg.attach(arguments.model)
    seq_len = WINDOW_LENGTH if model.spec.task.causal else None
    options = DataOptions(seq_len=seq_len, text_windows=N_WINDOWS)
    calibration = read_data(arguments.calibration, model.spec, options)
    stopwatch = Stopwatch.like(calibration, None)

    openers = {"headgauge": partial(nullcontext, pruned)}
    speedup = np.median(speedups(stopwatch, model, openers.values(), n_repeats=2))
    if arguments.blocks_alone:
        # A little less is asked for, so that noise in the timings takes no further block.
        wanted = 0.92 * speedup_of_blocks_alone(model, stopwatch, speedup)
        shallow = blocks_alone(
            arguments.model,
            arguments.calibration,
            eval_data=arguments.evaluation,
            speedup=wanted,
            distill=arguments.distill,
        )
        openers[f"{len(shallow.blocks)} blocks left"] = partial(nullcontext, shallow)
    drafts = rival_drafts(
        model, pruned, speedup, calibration, stopwatch, with_torch_pruning=arguments.torch_pruning
    )
    openers |= {name: partial(cutting, draft) for name, draft in drafts.items()}
    measured = speedups(stopwatch, model, openers.values(), n_repeats=4)
    paths = [arguments.evaluation, *arguments.also]
    print(f"Speed on {stopwatch}, as the median and its quartiles")
    print_row("intact", partial(nullcontext, model), [1.0], paths, options)
    for column, (name, opener) in enumerate(openers.items()):
        print_row(name, opener, measured[:, column], paths, options)
    if arguments.eight_bits:
        print_eight_bits({"intact": model, "headgauge": pruned}, stopwatch, paths, options)


if __name__ == "__main__":
    main()
