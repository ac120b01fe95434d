"""Times the ablation sweep beside a hook loop and other tools, and checks that all agree.

headgauge sweeps every head, set-up and checks included. Each rival is timed on one head of every
layer, half before and half after headgauge runs, and scaled to all heads.

    python benchmarks/sweep.py openai-community/gpt2 ids.npy --rivals hooks nnsight
"""

import argparse

import torch
from common import conditions, least_seconds, timed
from rivals import RIVALS, one_head_of_each_layer, run_rival
from torch.utils.flop_counter import FlopCounterMode

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.running.kernels import linear
from headgauge.engine.scheduling.journal import Journal
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.edits import zeroing
from headgauge.engine.variants.variant import Variant

LARGEST_GAP = 1e-3  # Between a rival's damage and headgauge's.


def peak_flop_rate(kernel, device):
    """Returns the FLOP/s of one kernel on a matrix product as large as that of GPT-2's MLP."""
    n_rows, n_in, n_out = 1024, 768, 3072
    product = linear(kernel, torch.randn(n_out, n_in, device=device), None)
    seconds = least_seconds(20, product, torch.randn(n_rows, n_in, device=device))
    return 2 * n_rows * n_in * n_out / seconds


def sweep_flops(model, data):
    """Counts the FLOPs of the matrix products that the sweep really does, on one head a layer."""
    journal = Journal()
    journal.entries["kernel"] = "default"  # The counter does not see oneDNN's products.
    engine = Engine(model, data, choose_metrics(None, data), journal=journal)
    first_heads = [head for head in engine.heads if head.number == 0]
    total = 0
    with model.evaluating():
        for ids in engine.plan():
            run = engine.runner.on(data.batch(ids))
            for head in first_heads:
                variant = Variant(zeroing(model, [head]))
                run.sums(variant)  # Only a layer's first pass must also wind the tape on.
                with FlopCounterMode(display=False) as counter:
                    run.sums(variant)
                total += counter.get_total_flops() * model.layers[head.layer].n_heads
    return total


def report_share_of_peak(model, data, seconds_by_setting):
    kernels = ["default"]
    if model.device.type == "cpu" and torch.backends.mkldnn.is_available():
        kernels.append("onednn-packed")
    peaks = {kernel: peak_flop_rate(kernel, model.device) for kernel in kernels}
    for kernel, peak in peaks.items():
        print(f"matmul peak, {kernel}: {peak / 1e9:.0f} GFLOP/s")
    flops = sweep_flops(model, data)
    for setting, seconds in seconds_by_setting.items():
        rate = flops / seconds
        peak = max(peaks.values()) if setting == "on" else peaks["default"]
        print(f"oneDNN {setting}: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak")


def load_rivals(names, model):
    rivals = {}
    for name in names:
        try:
            rivals[name] = RIVALS[name](model)
        except ValueError as error:
            print(f"{name} cannot load this model: {error!s:.80}")
    return rivals


def largest_gap(summed_damages, ablation):
    """Returns how far a rival's damages are from those in headgauge's `ablation`, at most."""
    return max(
        abs(damage / ablation.n_scored - ablation.delta[head.layer][head.number])
        for head, damage in summed_damages.items()
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--rivals", nargs="*", default=["hooks"], choices=RIVALS)
    parser.add_argument("--examples", type=int, help="How many to use (default: all)")
    parser.add_argument("--rival-batch", type=int, default=8, help="Examples in a rival's batch")
    parser.add_argument("--top", type=int, help="Race for this many heads")
    parser.add_argument(
        "--kernels", nargs="*", default=["on"], choices=["on", "off"], help="oneDNN on, or off"
    )
    parser.add_argument("--peak", action="store_true", help="Give the share of the matmul peak")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    model = hg.attach(arguments.model, device=arguments.device)
    size = {"batches": 1, "batch_size": arguments.examples} if arguments.examples else {}
    data = read_data(arguments.data, model.spec, DataOptions(**size))
    print(f"{arguments.model} on {data.info.description}; {conditions()}")

    ids, step = range(data.size), arguments.rival_batch
    batches = [data.batch(ids[start : start + step]) for start in ids[::step]]
    if arguments.top:  # A race runs on so many examples that the rivals would take hours.
        batches = batches[:1]
    rivals = load_rivals(arguments.rivals, model)
    timed_heads = one_head_of_each_layer(model)
    rival_seconds = dict.fromkeys(rivals, 0.0)
    rival_damages = {name: {} for name in rivals}

    def run_rivals(heads):
        for name, rival in rivals.items():
            seconds, damages = run_rival(rival, batches, heads, model.device)
            rival_seconds[name] += seconds
            rival_damages[name] |= damages

    run_rivals(timed_heads[::2])
    our_seconds, ablations = {}, {}
    for setting in arguments.kernels:
        with torch.backends.mkldnn.flags(enabled=setting == "on", allow_tf32=None):
            seconds, results = timed(hg.ablate, model, arguments.data, top=arguments.top, **size)
        our_seconds[setting], ablations[setting] = seconds, results.ablation
    run_rivals(timed_heads[1::2])

    n_timed_examples = sum(map(len, batches))
    for setting, ablation in ablations.items():
        seconds = our_seconds[setting]
        print(f"headgauge: {seconds:.1f} s ({ablation.runner}); top: {ablation.top(10)}")
        scale = len(ablation.ranking) / len(timed_heads) * data.size / n_timed_examples
        for name in rivals:
            for_all_heads = rival_seconds[name] * scale
            timing = f"{name}: {for_all_heads:.1f} s, {for_all_heads / seconds:.2f} times as long"
            if arguments.top:
                print(f"{timing}; timed on one batch")
                continue
            gap = largest_gap(rival_damages[name], ablation)
            print(f"{timing}; agrees within {gap:.0e}")
            if not gap < LARGEST_GAP:
                raise SystemExit(f"{name} gives other results.")
    if arguments.peak:
        report_share_of_peak(model, data, our_seconds)


if __name__ == "__main__":
    main()
