"""The ablation sweep beside a hook loop and other tools, with agreement of the results checked.

headgauge sweeps every head, set-up and checks included. Each rival is timed on one head of every
layer, half before and half after headgauge runs, and scaled to all heads.

    python benchmarks/sweep.py openai-community/gpt2 ids.npy --rivals hooks nnsight
"""

import argparse

import torch
from common import conditions, timed
from rivals import RIVALS
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import headgauge as hg
from headgauge.data.dataset import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.running.kernels import linear
from headgauge.engine.scheduling.journal import Journal
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.edits import zeroing
from headgauge.engine.variants.variant import Variant


def score(logits, batch):
    """The sum over scored positions, signed so that worse is higher."""
    scored, targets = batch.masks["main"].to(logits.device), batch.targets.to(logits.device)
    if batch.distractors is None:
        ignoring = targets.where(scored, -100).flatten()
        return functional.cross_entropy(logits.flatten(0, -2), ignoring, reduction="sum").item()
    pair = torch.stack([batch.distractors.to(logits.device), targets], dim=-1)
    return -logits.gather(-1, pair)[scored].diff().sum().item()


@torch.no_grad()
def run_rival(logits, batches, heads, device):
    """Seconds for each head, and its summed damage."""
    seconds, damages = 0.0, dict.fromkeys(heads, 0.0)
    for batch in batches:
        inputs = {key: tensor.to(device) for key, tensor in batch.inputs.items()}
        intact = score(logits(inputs), batch)
        for head in heads:
            spent, ablated = timed(lambda: score(logits(inputs, *head), batch))  # noqa: B023
            seconds, damages[head] = seconds + spent, damages[head] + ablated - intact
    return seconds, damages


def matmul_peak(device):
    x, weight = torch.randn(1024, 768, device=device), torch.randn(3072, 768, device=device)
    onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    kernels = [linear(kernel, weight, None) for kernel in ["default"] + ["onednn-packed"] * onednn]
    return [2 * 1024 * 768 * 3072 / min(timed(k, x)[0] for _ in range(20)) for k in kernels]


def sweep_flops(model, data):
    """Of the matrix products that the sweep really does, counted on one head of each layer."""
    journal = Journal()
    journal.entries["kernel"] = "default"  # The counter does not see oneDNN's products.
    engine, total = Engine(model, data, choose_metrics(None, data), journal=journal), 0
    firsts = [head for head in engine.heads if head.number == 0]
    with model.evaluating():
        for batch in map(data.batch, data.plan(engine.budget)):
            run = engine.runner.on(batch)
            for head in firsts:
                run.sums(Variant(zeroing(model, [head])))
                with FlopCounterMode(display=False) as counter:
                    run.sums(Variant(zeroing(model, [head])))
                total += counter.get_total_flops() * model.layers[head.layer].n_heads
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--rivals", nargs="*", default=["hooks"], choices=RIVALS)
    parser.add_argument("--examples", type=int, help="How many to use (default: all)")
    parser.add_argument("--rival-batch", type=int, default=8, help="Examples in a rival's batch")
    parser.add_argument("--top", type=int, help="Race for this many heads")
    parser.add_argument("--kernels", nargs="*", default=["on"], choices=["on", "off"])
    parser.add_argument("--peak", action="store_true", help="Give the share of the matmul peak")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    model = hg.attach(given.model, device=given.device)
    size = {"batches": 1, "batch_size": given.examples} if given.examples else {}
    data = read_data(given.data, model.spec, DataOptions(**size))
    starts = range(0, data.size, given.rival_batch)
    batches = [data.batch(range(at, min(at + given.rival_batch, data.size))) for at in starts]
    batches = batches[:1] if given.top else batches
    sample = [(i, 5 * i % layer.n_heads) for i, layer in enumerate(model.layers)]
    print(f"{given.model} on {data.info.description}; {conditions()}")

    rivals = {}
    for name in given.rivals:
        try:
            rivals[name] = RIVALS[name](given.model, model)
        except ValueError as error:
            print(f"{name} cannot load this model: {error!s:.80}")
    first = {n: run_rival(r, batches, sample[::2], model.device) for n, r in rivals.items()}
    runs = {}
    for kernel in given.kernels:
        with torch.backends.mkldnn.flags(enabled=kernel == "on", allow_tf32=None):
            runs[kernel] = timed(hg.ablate, model, given.data, top=given.top, **size)
    second = {n: run_rival(r, batches, sample[1::2], model.device) for n, r in rivals.items()}
    for ours, results in runs.values():
        ablation = results.ablation
        print(f"headgauge: {ours:.1f} s ({ablation.runner}); top: {ablation.top(10)}")
        scale = len(ablation.top()) / len(sample) * data.size / sum(map(len, batches))
        for name in rivals:
            seconds, damages = (
                (first[name][0] + second[name][0]) * scale,
                first[name][1] | second[name][1],
            )
            gaps = [
                abs(d / data.n_scored["main"] - ablation.delta[i][h])
                for (i, h), d in damages.items()
            ]
            agreement = "timed on one batch" if given.top else f"agrees within {max(gaps):.0e}"
            print(f"{name}: {seconds:.1f} s, {seconds / ours:.2f} times as long; {agreement}")
            if not given.top and not max(gaps) < 1e-3:
                raise SystemExit(f"{name} gives other results")
    if given.peak:
        peaks, flops = matmul_peak(model.device), sweep_flops(model, data)
        print(f"matmul peak, default and oneDNN: {[round(peak / 1e9) for peak in peaks]} GFLOP/s")
        for kernel, (ours, _) in runs.items():
            share = flops / ours / (max(peaks) if kernel == "on" else peaks[0])
            print(f"oneDNN {kernel}: {flops / ours / 1e9:.0f} GFLOP/s, {share:.0%} of the peak")


if __name__ == "__main__":
    main()
