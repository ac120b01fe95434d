"""Counts how often the intervals of `--exact` hold what an exact sweep of all the data gives.

It also counts how often the race of `--top` finds that sweep's top heads. Every head is ablated on
every example once. Each seeded draw then looks its exact passes up.

    python benchmarks/intervals.py MODEL DATA --examples 64 --seq-len 40
"""

import argparse

import numpy as np
from common import conditions

import headgauge as hg
from headgauge.ablation.budget import spend_budget
from headgauge.ablation.estimate import Estimate
from headgauge.ablation.estimator import Estimator, means
from headgauge.ablation.race import N_SCOUTED, is_tied, run_rounds
from headgauge.ablation.scouting import few_examples_may_matter, scout
from headgauge.ablation.slopes import slopes
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics


def report(exact, first_order, counts, n_exact, n_draws, **options):
    """Prints the coverage, bias and width over seeded draws from a table of exact changes."""

    def measure(heads, examples):
        return exact[np.ix_(heads, examples)]

    truth = exact.sum(1) / counts.sum()
    draws = [
        spend_budget(first_order, counts, measure, n_exact, np.random.default_rng(seed), **options)
        for seed in range(n_draws)
    ]
    errors = np.array([draw.change - truth for draw in draws])
    margins = np.array([draw.margin for draw in draws])
    covered, largest = abs(errors) <= margins, truth.argmax()
    varies = errors.std(0) > 0  # A head that always gets every example does not.
    bias = errors.mean(0)[varies] / errors.std(0)[varies] * np.sqrt(n_draws)
    exact_margins = spend_budget(exact, counts, measure, n_exact, np.random.default_rng(0)).margin
    width = np.median(margins) / np.median(exact_margins)
    print(
        f"exact {n_exact}: covers {covered.mean():.1%}, and {covered[:, largest].mean():.1%} for "
        f"the largest, in {np.mean([draw.n_exact for draw in draws]):.1f} passes for each head; "
        f"mean errors are {np.sqrt(np.mean(bias**2)):.2f} standard errors (1 is "
        f"noise); median width {width:.2f} of the exact sweep's"
    )


def report_race(exact, first_order, counts, k, n_draws, scouting):
    """Prints how well and how cheaply seeded races find the top `k` in a table of exact changes."""

    def measure(heads, examples):
        return exact[np.ix_(heads, examples)]

    true_top = np.argsort(-exact.sum(1))[:k]
    scouted = scout(first_order, measure, N_SCOUTED) if scouting else None
    n_found, n_passes, n_tied, is_honest = [], [], [], []
    for seed in range(n_draws):
        random = np.random.default_rng(seed)
        estimator = Estimator(first_order, counts, measure, random, scouted=scouted)
        damages = means(estimator, run_rounds(estimator, k))
        order = np.argsort(-damages.change)
        delta, margin = damages.change[order], damages.margin[order]
        tied = order[is_tied(Estimate(delta, delta - margin, delta + margin), k)]
        n_found.append(np.isin(order[:k], true_top).sum())
        n_tied.append(len(tied))
        is_honest.append(np.isin(np.setxor1d(order[:k], true_top), tied).all())
        n_passes.append((estimator.is_measured | estimator.is_scouted).sum())
    print(
        f"top {k}: finds all for {np.mean(np.equal(n_found, k)):.0%} of seeds, and "
        f"{np.mean(n_found):.2f} on average, in {np.mean(n_passes) / exact.size:.0%} of the "
        f"passes; finds all or marks every miss as tied for {np.mean(is_honest):.1%}, with "
        f"{np.mean(n_tied):.1f} heads tied"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--examples", type=int, default=64)
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--draws", type=int, default=400)
    arguments = parser.parse_args()
    model = hg.attach(arguments.model)
    size = DataOptions(batches=1, batch_size=arguments.examples, seq_len=arguments.seq_len)
    data = read_data(arguments.data, model.spec, size)
    print(f"{arguments.model} on {data.info.description}; {conditions()}")
    engine, ids = Engine(model, data, choose_metrics(None, data)), range(data.size)
    gradient = slopes(engine, engine.heads, "main", ids)
    exact = engine.changes([(head,) for head in engine.heads], "Exact", ids)[:, :, 0, 0]
    scouting = few_examples_may_matter(data)
    options = {
        "scouting": scouting,
        "costs": np.array([engine.cost_of((h,)) for h in engine.heads]),
    }
    for n_exact in (2, 4, 6, 16):
        report(exact, gradient.changes, gradient.counts, n_exact, arguments.draws, **options)
    for k in (3, 10):
        report_race(exact, gradient.changes, gradient.counts, k, arguments.draws, scouting)


if __name__ == "__main__":
    main()
