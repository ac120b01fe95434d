"""Compares the shift of `steer` with one vector in the residual stream, at equal effect.

That vector is the difference of the stream's means after a block, on the same rows and positions.
It is added at every position, by a plain hook. Both are tried at several strengths on the held-out
rows, and the KL is interpolated. The best block is chosen on those rows too, which favours it.

    headgauge steer MODEL --data PAIRS --out RESULTS
    python benchmarks/steering.py RESULTS [BLOCK...]
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import headgauge as hg
from headgauge.api.steering import ordinary_text
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.scheduling.journal import Journal
from headgauge.steering.pairs import make_pairs

STRENGTHS = (0.3, 0.45, 0.6, 0.8, 1, 1.3, 1.7, 2.2)
EFFECTS = (0.5, 0.7, 0.8, 1)


class Bench:
    """Measures shifts with plain forward passes."""

    def __init__(self, model, path, against):
        self.module, self.blocks = model.module, [block.module for block in model.blocks]
        rows = read_data(path, replace(model.spec, scored=False), DataOptions())
        pairs = make_pairs(model, rows, Journal(), against=against)
        choosing, held_out = pairs.prompts.split(pairs.n_rows // 2, seed=0)
        goals, starts = (
            self.means(pairs.data.batch(f(choosing))) for f in (pairs.goals, pairs.starts)
        )
        self.vectors = goals - starts
        self.starts = pairs.data.batch(pairs.starts(held_out))
        self.before = self.log_probability(self.starts)
        self.gap = self.log_probability(pairs.data.batch(pairs.goals(held_out))) - self.before
        text = ordinary_text(model, None, DataOptions())
        self.text = text.batch(range(text.size))
        self.intact = self.predictions(self.text)

    def means(self, batch):
        means = []
        hooks = [
            block.register_forward_hook(lambda _, __, out: means.append(out[batch.scored].mean(0)))
            for block in self.blocks
        ]
        self.module.base_model(**batch.inputs)
        for hook in hooks:
            hook.remove()
        return torch.stack(means)

    def after_block(self, block, strength):
        shift = strength * self.vectors[block]
        return self.blocks[block].register_forward_hook(lambda _, __, output: output + shift)

    def predictions(self, batch):
        hidden = self.module.base_model(**batch.inputs).last_hidden_state
        return self.module.get_output_embeddings()(hidden[batch.scored]).log_softmax(1)

    def log_probability(self, batch):
        return float(self.predictions(batch).gather(1, batch.targets[batch.scored][:, None]).sum())

    def effect(self):
        return (self.log_probability(self.starts) - self.before) / self.gap

    def kl(self):
        return float(
            (self.intact.exp() * (self.intact - self.predictions(self.text))).sum(1).mean()
        )

    def describe(self, shifting):
        """Gives the KL at each of `EFFECTS`, up to the strength with the most effect."""
        effects, kls = [0], [0]
        for strength in STRENGTHS:
            with shifting(strength):
                if (effect := self.effect()) < effects[-1]:
                    break
                effects.append(effect)
                kls.append(self.kl())
        at_effects = np.interp(EFFECTS, effects, np.sqrt(kls), right=np.nan) ** 2
        return f"KL {at_effects.round(3)}; at most {effects[-1]:.2f}, with a KL of {kls[-1]:.2f}"


@torch.no_grad()
def main(folder, *blocks):
    results = hg.read_results(folder)
    model = hg.attach(results.run.model)
    bench = Bench(model, results.run.settings["data"], results.steering.against)

    def on_heads(strength):
        shifts = results.steering.shifts
        return hg.edit(model, {head: hg.Shift(strength * shifts[head]) for head in shifts})

    print(f"At effects of {EFFECTS}\nHeads: {bench.describe(on_heads)}", flush=True)
    for block in map(int, blocks or range(len(model.blocks))):
        print(f"Block {block}: {bench.describe(partial(bench.after_block, block))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
