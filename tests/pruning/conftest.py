import numpy as np
import pytest
import tiny
import torch
from torch.nn import functional

from headgauge.models.hooking.projection import all_linears
from headgauge.pruning.figures.stopwatch import Stopwatch


def pretended_time(module):
    """Every linear layer takes a while, and more for its weights."""
    weights = [linear.n_in * linear.n_out for linear in all_linears(module).values()]
    return sum(100 + n for n in weights)


@pytest.fixture
def steady_clock(monkeypatch):
    """Real timings of tiny models are noise, and would choose other cuts from run to run."""

    def once(context):
        with context() as model:
            return pretended_time(model.module)

    monkeypatch.setattr(Stopwatch, "seconds", lambda _, models: np.array([[*map(once, models)]]))
    return pretended_time


@pytest.fixture(scope="session")
def voting_rows():
    """Makes rows whose class is the third of the vocabulary with most of their tokens."""

    def make(count, seed):
        ids = torch.randint(
            5, tiny.VOCAB, (count, 9), generator=torch.Generator().manual_seed(seed)
        )
        ids[:, 0] = 1
        labels = functional.one_hot(ids[:, 1:] % 3, 3).sum(1).argmax(1)
        return [{"input_ids": row, "label": int(y)} for row, y in zip(ids, labels, strict=True)]

    return make


@pytest.fixture(scope="session")
def voter(voting_rows):
    """A small classifier that was trained on such rows."""
    rows = voting_rows(6400, seed=9)
    ids, labels = (
        torch.stack([r["input_ids"] for r in rows]),
        torch.tensor([r["label"] for r in rows]),
    )
    stock = tiny.build("distilbert")
    torch.manual_seed(0)
    model = type(stock)(stock.config).eval()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for batch, targets in zip(ids.split(64), labels.split(64), strict=True):
        optimiser.zero_grad()
        model(batch, labels=targets).loss.backward()
        optimiser.step()
    model.zero_grad()
    return model
