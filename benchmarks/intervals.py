"""How often the intervals of `--exact` hold what an exact sweep of all the data gives.

Every head is ablated on every example once. Each seeded draw then looks its exact passes up.

    python benchmarks/intervals.py MODEL DATA --examples 64 --seq-len 40
"""

import argparse

import numpy as np
from common import conditions

import headgauge as hg
from headgauge.ablation.control import corrected
from headgauge.ablation.slopes import slopes
from headgauge.data.dataset import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics


def report(exact, guesses, counts, n_exact, n_draws):
    def measure(heads, examples):
        return exact[np.ix_(heads, examples)]

    truth = exact.sum(1) / counts.sum()
    draws = [
        corrected(guesses, counts, measure, n_exact, np.random.default_rng(seed))
        for seed in range(n_draws)
    ]
    errors = np.array([draw.change - truth for draw in draws])
    margins = np.array([draw.margin for draw in draws])
    covered, largest = abs(errors) <= margins, np.argsort(-truth)[:10]
    bias = errors.mean(0) / errors.std(0) * np.sqrt(n_draws)
    whole = corrected(exact, counts, measure, n_exact, np.random.default_rng(0)).margin
    print(
        f"exact {n_exact}: covers {covered.mean():.1%}, and {covered[:, largest].mean():.1%} for "
        f"the ten largest; mean errors are {np.sqrt(np.mean(bias**2)):.2f} standard errors (1 is "
        f"noise); median width {np.median(margins) / np.median(whole):.2f} of the exact sweep's"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--examples", type=int, default=64)
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--draws", type=int, default=400)
    given = parser.parse_args()
    model = hg.attach(given.model)
    size = DataOptions(batches=1, batch_size=given.examples, seq_len=given.seq_len)
    data = read_data(given.data, model.spec, size)
    print(f"{given.model} on {data.info.description}; {conditions()}")
    engine, ids = Engine(model, data, choose_metrics(None, data)), range(data.size)
    first = slopes(engine, engine.heads, "main", ids)
    exact = engine.changes([(head,) for head in engine.heads], "Exact", ids)[:, :, 0, 0]
    for n_exact in (4, 8, 16):
        report(exact, first.changes, first.counts, n_exact, given.draws)


if __name__ == "__main__":
    main()
