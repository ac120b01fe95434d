"""A model script: a small language model with no output projection and no additive residual.

Each layer writes its heads to a slot of its own, once, and later layers read the slots.

    python examples/slot_model.py slots.pt                # train, on the CPU
    headgauge audit examples/slot_model.py --ckpt slots.pt

With SMOKE=1 the training is a few steps long, and the audit uses SyntheticLoader.
"""

import contextlib
import os
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

SMOKE = os.environ.get("SMOKE") == "1"
MICRO_BATCH, SEQ_LEN, SEED = 32, 64, 0
DATA_DIR = "generated"  # A real project would read its shards from here.
device = "cpu"
amp_ctx = contextlib.nullcontext

N_WORDS, N_NAMES = 32, 64
PROBES = ("dup", "fact", "first")
_PROBE_TOK = {name: N_WORDS + N_NAMES + i for i, name in enumerate(PROBES)}
VOCAB = N_WORDS + N_NAMES + len(PROBES)
_WORLD = np.random.default_rng(0)
FOLLOWERS = _WORLD.integers(N_WORDS, size=(N_WORDS, 3))
FACTS = _WORLD.permutation(N_WORDS)


class ShardLoader:
    """Words from a Markov chain. With chance `insert_p`, a probe follows a word:

    dup    a run of names, then one of them again and the marker: the name that came after it
    fact   the marker: a fixed function of the word before it
    first  the marker: the first word of the row
    """

    def __init__(self, data_dir, split, batch, seq_len, insert_p=0.0, seed=SEED):
        self.batch, self.seq_len, self.insert_p = batch, seq_len, insert_p
        self.seed = [seed, split == "val"]
        self.reset()

    def reset(self):
        self.random = np.random.default_rng(self.seed)

    def _row(self):
        random = self.random
        names = (N_WORDS + random.permutation(N_NAMES)).tolist()
        word = int(random.integers(N_WORDS))
        row = [word]
        for chance, pick in random.random((self.seq_len, 2)):
            if len(row) > self.seq_len:
                break
            word = int(FOLLOWERS[word, int(3 * pick)])
            row.append(word)
            if chance < self.insert_p / 3:
                run = [names.pop() for _ in range(8)]
                row += run
                for cue in 2 * random.permutation(4)[:3]:
                    row += [run[cue], _PROBE_TOK["dup"], run[cue + 1]]
            elif chance < self.insert_p * 2 / 3:
                row += [_PROBE_TOK["fact"], int(FACTS[word])]
            elif chance < self.insert_p:
                row += [_PROBE_TOK["first"], row[0]]
        return row[: self.seq_len + 1]

    def next_batch(self, device):
        rows = torch.tensor([self._row() for _ in range(self.batch)], device=device)
        return rows[:, :-1], rows[:, 1:]


def SyntheticLoader(batch, seq_len, seed):
    return ShardLoader(DATA_DIR, "val", batch, seq_len, insert_p=0.05, seed=seed)


class Attention(nn.Module):
    """Reads `width` columns, and returns its heads side by side."""

    def __init__(self, width, d, n_heads):
        super().__init__()
        self.Wq, self.Wk, self.Wv = (nn.Linear(width, d, bias=False) for _ in range(3))
        self.by_distance = nn.Parameter(torch.zeros(n_heads, SEQ_LEN))

    def forward(self, x):
        n_heads, places = len(self.by_distance), torch.arange(x.shape[1], device=x.device)
        q, k, v = (
            w(x).unflatten(2, (n_heads, -1)).transpose(1, 2) for w in (self.Wq, self.Wk, self.Wv)
        )
        distance = places[:, None] - places
        bias = (8 * self.by_distance[:, distance]).masked_fill(distance < 0, -torch.inf)
        pattern = (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1)
        return (pattern @ v).transpose(1, 2).flatten(2)


class DeltaLM(nn.Module):
    L, H, d = 2, 4, 96

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, self.d), nn.Embedding(SEQ_LEN, self.d)
        nn.init.normal_(self.places.weight, std=0.2)
        self.atts = nn.ModuleList(
            Attention(self.d * (i + 1), self.d, self.H) for i in range(self.L)
        )
        self.readout = nn.Sequential(
            nn.Linear(self.d * (self.L + 1), 192), nn.GELU(), nn.Linear(192, VOCAB)
        )

    def intervene(self, x, zeroed):
        """Logits with each `(layer, head, None)` zeroed. Layers count from 1."""
        slots = [self.tokens(x) + self.places.weight[: x.shape[1]]]
        for layer, attention in enumerate(self.atts, 1):
            kept = torch.ones(self.H, self.d // self.H, device=x.device)
            kept[[head for at, head, _ in zeroed if at == layer]] = 0
            slots.append(attention(torch.cat(slots, dim=2)) * kept.flatten())
        return self.readout(torch.cat(slots, dim=2))

    def forward(self, x):
        return self.intervene(x, [])


def train(path, steps):
    torch.manual_seed(SEED)
    model = DeltaLM().to(device)
    loader = ShardLoader(DATA_DIR, "train", MICRO_BATCH, SEQ_LEN, insert_p=0.4)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for step in range(1, steps + 1):
        x, y = loader.next_batch(device)
        losses = functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
        by_probe = {name: losses[x.flatten() == t].mean() for name, t in _PROBE_TOK.items()}
        optimiser.zero_grad()
        (losses.mean() + 0.3 * sum(by_probe.values())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 250 == 0:
            print(step, *(f"{name} {loss.item():.3f}" for name, loss in by_probe.items()))
    torch.save({"model": model.state_dict(), "step": steps}, path)


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else "slots.pt", steps=10 if SMOKE else 2500)
