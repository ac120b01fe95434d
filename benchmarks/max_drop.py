"""Counts how often the true drop exceeds `--max-drop`, over seeds, on a small trained classifier.

    python benchmarks/max_drop.py --seeds 20 --max-drop 0.02

A row's class is the third of the vocabulary that has most of its tokens. Rows can be made without
end, so each seed gets new ones, and the true drop is taken on many more.
"""

import argparse

import torch
import transformers
from common import conditions
from torch.nn import functional

import headgauge as hg

VOCABULARY, LENGTH, N_CLASSES = 96, 16, 3
N_CALIBRATION, N_TRUE = 200, 50_000


def draw(count):
    """Returns rows of token ids, and their classes."""
    ids = torch.randint(3, VOCABULARY, (count, LENGTH))
    ids[:, 0] = 1
    return ids, functional.one_hot(ids[:, 1:] % N_CLASSES).sum(1).argmax(1)


def trained_classifier():
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY, dim=64, hidden_dim=256, n_layers=3, n_heads=8, num_labels=N_CLASSES
    )
    model = transformers.DistilBertForSequenceClassification(config)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(200):
        ids, labels = draw(64)
        optimiser.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, ids, labels):
    predicted = torch.cat([model(batch).logits.argmax(1) for batch in ids.split(500)])
    return (predicted == labels).double().mean().item()


def as_rows(ids, labels):
    return [{"input_ids": row, "label": int(label)} for row, label in zip(ids, labels, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--max-drop", type=float, default=0.02)
    parser.add_argument("--rows", type=int, default=2000, help="Of evaluation data")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model, many = trained_classifier(), draw(N_TRUE)
    intact = accuracy(model, *many)
    print(f"Intact accuracy {intact:.1%}; {conditions()}")

    drops = []
    for seed in range(arguments.seeds):
        torch.manual_seed(1 + seed)
        data, evaluation = draw(N_CALIBRATION)[0], as_rows(*draw(arguments.rows))
        pruned, results = hg.prune(
            model, data, eval_data=evaluation, max_drop=arguments.max_drop, seed=seed
        )
        drops.append(intact - accuracy(pruned, *many))
        beyond = sum(point.drop_bound > arguments.max_drop for point in results.pruning.frontier)
        print(
            f"seed {seed}: {results.pruning.speedup:.1f}x, true drop {drops[-1]:.4f}, reported "
            f"{results.pruning.drop:.4f}; {beyond} sizes were beyond the budget",
            flush=True,
        )
    n_beyond = sum(drop > arguments.max_drop for drop in drops)
    print(f"The true drop exceeds {arguments.max_drop:g} for {n_beyond} of {len(drops)} seeds.")


if __name__ == "__main__":
    main()
