"""Times one call that logs pattern scores, in forward passes on a training batch.

python benchmarks/logging_cost.py
"""

import torch
import transformers
from common import conditions, least_seconds

import headgauge as hg

# The number of layers, the width, and the shape of a training batch.
SIZES = ((2, 64, (32, 48)), (4, 128, (32, 64)), (12, 768, (8, 128)))


def report(n_layers, width, shape):
    config = transformers.GPT2Config(n_layer=n_layers, n_embd=width, n_head=4, vocab_size=512)
    module = transformers.GPT2LMHeadModel(config).eval()
    model = hg.attach(module)
    ids = torch.randint(config.vocab_size, shape)
    forward_seconds = least_seconds(5, module, ids)

    def cost_on(data):
        return least_seconds(5, hg.probe, model, data=data, ablation=False) / forward_seconds

    print(
        f"{n_layers} layers of width {width}, batches of {shape}: the built-in repeats cost "
        f"{cost_on(None):.1f} forward passes, four rows {cost_on(ids[:4]):.1f}, and the whole "
        f"batch {cost_on(ids):.1f}"
    )


if __name__ == "__main__":
    print(conditions())
    for size in SIZES:
        report(*size)
