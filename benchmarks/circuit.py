"""Compares `trace` with the same work in TransformerLens hooks, and with plain gradients.

The hooks make one pass for each patch. A sample of each kind of pass is timed and scaled.

    python benchmarks/circuit.py openai-community/gpt2 TASK.csv
"""

import resource
import sys

import torch
from common import conditions, timed

import headgauge as hg
from headgauge.circuits import edges
from headgauge.circuits.bench import Benches
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.graph import Graph
from headgauge.heads import parse_heads
from headgauge.models.layout.residual import find_stream


def one_gradient(model, data, ranking_rows, held_out):
    """Returns the faithfulness of plain edge attribution patching: one gradient, at the prompt."""
    engine = Engine(model, data, choose_metrics(None, data), mode="resample")
    with model.evaluating():
        graph = Graph(find_stream(model, data.batch([0]).inputs))
    benches = Benches(engine, graph, ranking_rows)
    slopes = benches.mean("One gradient", lambda bench: bench.slopes_on_the_way(1)) * graph.edges
    order = edges.by_size_of_estimate(graph, slopes)
    return edges.faithfulness(Benches(engine, graph, held_out), order)[0]


@torch.no_grad()
def with_hooks(name, model, batch, circuit):
    """Returns the seconds for patches by position and for exact edges, and prints their errors."""
    from transformer_lens.model_bridge import TransformerBridge

    lens = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    ids, scored = batch.inputs["input_ids"], batch.scored
    pairs = torch.stack([batch.distractors[scored], batch.targets[scored]], dim=1)

    def lead(*hooks):
        return float(
            lens.run_with_hooks(ids, fwd_hooks=hooks)[scored].gather(1, pairs).diff().mean()
        )

    on_prompts, on_counterfactuals = (
        lens.run_with_cache(x, names_filter=lambda point: point.endswith("hook_z"))[1]
        for x in (ids, batch.counterfactual["input_ids"])
    )
    baseline, gaps, by_position = lead(), [], []
    differs = int((ids != batch.counterfactual["input_ids"]).any(0).nonzero()[0])
    for layer in range(0, len(model.layers), 2):
        point = f"blocks.{layer}.attn.hook_z"
        head = 5 * layer % model.layers[layer].n_heads
        at = ids.shape[1] - 1 - layer % 5

        def patch(z, hook, point=point, head=head, at=at):
            z[:, at, head] = on_counterfactuals[point][:, at, head]
            return z

        seconds, patched = timed(lead, (point, patch))
        by_position.append(
            seconds * (ids.shape[1] - differs) * sum(x.n_heads for x in model.layers)
        )
        gaps.append(baseline - patched - circuit.by_position[layer][head][at])
    lens.set_use_split_qkv_input(True)
    exact, by_edge = [edge for edge in circuit.edges if edge.delta is not None], []
    for edge in [edge for edge in exact if edge.input and edge.source[-1].isdigit()][:6]:
        (layer, head), target = parse_heads(model.layers, [edge.source, edge.target])
        point = f"blocks.{layer}.attn.hook_z"
        shift = (on_counterfactuals[point] - on_prompts[point])[:, :, head] @ model.weights(
            layer
        ).W_O[head]

        def shifted(stream, hook, shift=shift, head=target.number):
            stream = stream.clone()
            stream[:, :, head] += shift
            return stream

        seconds, patched = timed(lead, (f"blocks.{target.layer}.hook_{edge.input}_input", shifted))
        by_edge.append(seconds * len(exact))
        gaps.append(baseline - patched - edge.delta)
    print("disagreements:", *(f"{abs(gap):.0e}" for gap in gaps))
    return sum(by_position) / len(by_position), sum(by_edge) / len(by_edge)


def main(name, task):
    print(f"{name}; {conditions()}")
    ours, results = timed(hg.trace, name, task)
    circuit, memory = results.circuit, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"headgauge: {ours:.0f} s and {memory:.1f} GB\n{results}", flush=True)
    model = hg.attach(name)
    data = read_data(task, model.spec, DataOptions())
    ranking_rows, held_out = data.split(data.size // 2, 0)
    by_one_gradient = one_gradient(model, data, ranking_rows, held_out)
    for learned, plain in zip(circuit.faithfulness, by_one_gradient, strict=True):
        print(f"Learned: {learned}\nBy one gradient: {plain}")
    parts = with_hooks(name, model, data.batch(ranking_rows), circuit)
    print(
        f"TransformerLens: {parts[0]:.0f} s by position and {parts[1]:.0f} s for the exact edges, "
        f"{sum(parts) / ours:.1f} times as long before it has ranked any edge"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
