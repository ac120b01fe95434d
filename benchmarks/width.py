"""Times how soon `--exact` reaches the median interval of an exact sweep on 32 examples.

The exact sweep runs on every fifth head, and is scaled to all. Rivals are timed on one batch and
one head of each layer, and scaled too. With oneDNN off, the exact sweep is timed on 8 examples.

    python benchmarks/width.py MODEL DATA --exact 6 --rivals hooks nnsight_skipping
"""

import argparse

import numpy as np
import torch
from common import conditions, timed
from rivals import RIVALS, one_head_of_each_layer, run_rival

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.heads import all_heads, head_names

N_EXACT = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--examples", type=int, default=128)
    parser.add_argument("--exact", type=int, default=6)
    parser.add_argument("--rivals", nargs="*", default=["hooks"], choices=RIVALS)
    parser.add_argument("--kernels", nargs="*", default=["on", "off"], choices=["on", "off"])
    arguments = parser.parse_args()
    model = hg.attach(arguments.model)
    heads = all_heads(model.layers)
    timed_heads = heads[::5]
    print(f"{arguments.model}; {conditions()}")

    def sweep(n_examples, **options):
        """Returns the seconds of a sweep, and the median width of the timed heads' intervals."""
        seconds, results = timed(
            hg.ablate, model, arguments.data, batches=n_examples // 8, **options
        )
        low, high = results.ablation.low, results.ablation.high
        return seconds, np.median([high[i][h] - low[i][h] for i, h in timed_heads])

    batch = read_data(arguments.data, model.spec, DataOptions(batches=1)).batch(range(8))
    rival_heads = one_head_of_each_layer(model)
    rival_seconds = {}
    for name in arguments.rivals:
        seconds, _ = run_rival(RIVALS[name](model), [batch], rival_heads, model.device)
        rival_seconds[name] = seconds * len(heads) / len(rival_heads) * N_EXACT / len(batch)

    exact_width = None
    for kernel in arguments.kernels:
        torch.backends.mkldnn.enabled = kernel == "on"
        # Only the first exact sweep must give a width. A later one is only timed.
        n_examples = 8 if exact_width else N_EXACT
        one_head = head_names(model.layers, timed_heads[-1:])
        sweep(n_examples, heads=one_head)  # Only a first call times the kernels, so leave it out.
        set_up, _ = sweep(n_examples, heads=one_head)
        seconds, width = sweep(n_examples, heads=head_names(model.layers, timed_heads))
        exact_width = exact_width or width
        seconds_per_head = (seconds - set_up) / (len(timed_heads) - 1) * N_EXACT / n_examples
        other_seconds = {"exact": set_up + seconds_per_head * len(heads)} | rival_seconds
        seconds, width = sweep(arguments.examples, exact=arguments.exact)
        ratios = ", ".join(f"{name} {t / seconds:.1f}x" for name, t in other_seconds.items())
        print(
            f"oneDNN {kernel}: {seconds:.0f} s for {width / exact_width:.2f} of the width; "
            f"{ratios}",
            flush=True,
        )


if __name__ == "__main__":
    main()
