"""Times the sweep, `--exact` and pruning beside a hook loop, on a random Llama in bfloat16.

It downloads nothing. On a GPU the model has the shape of Llama 3 8B, which is meant for a card with
80 GB, and `--layers` makes it smaller. On a CPU it is tiny, which only shows that all of this runs.

    python benchmarks/gpu.py
"""

import argparse

import torch
import transformers
from common import conditions, timed
from rivals import hook_loop
from torch.nn import functional

import headgauge as hg

N_ROWS, N_SWEPT = 64, 4


def random_llama(n_layers, width, device):
    """Returns a model with the proportions of Llama 3 8B, which has a width of 4096."""
    config = transformers.LlamaConfig(
        vocab_size=width * 128_256 // 4096,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=n_layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class HookLoop:
    """Ablates heads by a hook and a whole forward pass for each."""

    def __init__(self, model, ids):
        self._logits_without = hook_loop(model)
        self._inputs = {"input_ids": ids.to(model.device), "use_cache": False}
        self._intact_loss = self._loss_without(None)

    @torch.no_grad()
    def _loss_without(self, head):
        logits = self._logits_without(self._inputs, head)[:, :-1].flatten(0, 1).float()
        return functional.cross_entropy(logits, self._inputs["input_ids"][:, 1:].flatten()).item()

    def damages(self, heads):
        return [self._loss_without(head) - self._intact_loss for head in heads]


def report(what, seconds, hook_seconds, remark):
    print(
        f"{what}: {seconds:.1f} s, and the hook loop takes {hook_seconds / seconds:.2f} times as "
        f"long; {remark}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--heads", type=int, default=4, help="How many of each layer to ablate")
    arguments = parser.parse_args()
    on_gpu = arguments.device != "cpu"
    n_layers, width, length = (32, 4096, 256) if on_gpu else (2, 128, 16)
    n_layers = arguments.layers or n_layers
    torch.manual_seed(0)
    module = random_llama(n_layers, width, arguments.device)
    model = hg.attach(module)
    card = torch.cuda.get_device_name() if model.device.type == "cuda" else arguments.device
    print(f"{n_layers} layers of width {width}, rows of {length} tokens; {card}; {conditions()}")

    ids = torch.randint(module.config.vocab_size, (N_ROWS, length))
    heads = [hg.Head(i, number) for i in range(n_layers) for number in range(arguments.heads)]
    names = [f"L{head.layer}H{head.number}" for head in heads]
    hook_seconds, hook_damages = timed(HookLoop(model, ids[:N_SWEPT]).damages, heads)
    for_a_head_and_row = hook_seconds / len(heads) / N_SWEPT  # It scales the hook loop below.

    seconds, results = timed(hg.ablate, model, ids[:N_SWEPT], heads=names)
    ablation = results.ablation
    damages = [ablation.delta[head.layer][head.number] for head in heads]
    gap = max(abs(ours - theirs) for ours, theirs in zip(damages, hook_damages, strict=True))
    remark = f"they agree within {gap:.0e}, and the noise floor is {ablation.noise_floor:.0e}"
    report(f"Sweep of {len(heads)} heads on {N_SWEPT} rows", seconds, hook_seconds, remark)

    seconds, _ = timed(hg.ablate, model, ids, heads=names, exact=N_SWEPT)
    hook_seconds = for_a_head_and_row * len(heads) * N_ROWS
    report(f"--exact {N_SWEPT} on {N_ROWS} rows", seconds, hook_seconds, "it has every row")

    seconds, (_, results) = timed(hg.prune, model, ids, fraction=0.25, mlp_fraction=0.25)
    hook_seconds = for_a_head_and_row * results.pruning.before.heads * N_ROWS
    remark = f"it only ranks the heads. The pruned model is {results.pruning.speedup:.2f}x as fast"
    report(
        f"Pruning a quarter of heads and neurons on {N_ROWS} rows", seconds, hook_seconds, remark
    )


if __name__ == "__main__":
    main()
