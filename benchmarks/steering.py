"""Compares `steer` with one vector that is added to the residual stream, at equal effect.

That vector is the difference of the stream's means after a block, on the same rows and positions.
It is added at every position, by a plain hook. Its layer and strength are chosen on the rows that
judge, which favours it.

    python benchmarks/steering.py MODEL PAIRS MAX_KL [against]
"""

import sys
from contextlib import nullcontext
from dataclasses import replace

import torch
from common import conditions, timed
from scipy import optimize

import headgauge as hg
from headgauge.api.steering import ordinary_text
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.scheduling.journal import Journal
from headgauge.steering.pairs import make_pairs

STRENGTHS = (0.25, 0.5, 1, 2, 4)


class Stream:
    """Measures vectors in the residual stream with plain forward passes."""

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

    def predictions(self, batch, layer=None, strength=0):
        def shift(_module, _args, output):
            return output + strength * self.vectors[layer]

        with nullcontext() if layer is None else self.blocks[layer].register_forward_hook(shift):
            hidden = self.module.base_model(**batch.inputs).last_hidden_state
        return self.module.get_output_embeddings()(hidden[batch.scored]).log_softmax(1)

    def log_probability(self, batch, *shift):
        targets = batch.targets[batch.scored][:, None]
        return float(self.predictions(batch, *shift).gather(1, targets).sum())

    def effect(self, layer, strength):
        return (self.log_probability(self.starts, layer, strength) - self.before) / self.gap

    def kl(self, layer, strength):
        shifted = self.predictions(self.text, layer, strength)
        return float((self.intact.exp() * (self.intact - shifted)).sum(1).mean())

    def reaching(self, layer, effect):
        """Returns the least strength that has this effect, or else None, and the most effect."""
        weaker, most = 0, 0
        for strength in STRENGTHS:
            reached = self.effect(layer, strength)
            if reached >= effect:
                found = optimize.brentq(
                    lambda s: self.effect(layer, s) - effect, weaker, strength, rtol=0.03
                )
                return found, reached
            if reached < most:
                break
            weaker, most = strength, reached
        return None, most


@torch.no_grad()
def main(name, path, max_kl, against=False):
    model = hg.attach(name)
    seconds, (_, results) = timed(
        hg.steer, model, path, max_kl=float(max_kl), against=bool(against)
    )
    steering = results.steering
    print(f"{conditions()}: steer took {seconds:.0f} s")
    print(f"{len(steering.heads)} heads: effect {steering.effect:.2f}, KL {steering.kl:.3f}")
    stream = Stream(model, path, bool(against))
    for layer in range(len(model.blocks)):
        strength, most = stream.reaching(layer, steering.effect)
        if strength:
            print(f"Block {layer}: KL {stream.kl(layer, strength):.3f} at strength {strength:.2f}")
        else:
            print(f"Block {layer}: the effect reaches only {most:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
