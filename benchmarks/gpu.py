"""Times the sweep beside a hook loop, on a random model shaped as an 8B Llama, in bfloat16.

It downloads nothing, and needs about 20 GB of device memory. Both sides ablate the same heads, a
few of every layer.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --layers 2 --width 256 --length 32    # To try it out.
"""

import argparse

import torch
import transformers
from common import conditions, timed
from rivals import hook_loop
from torch.nn import functional

import headgauge as hg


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--examples", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--heads", type=int, default=4, help="How many of each layer to ablate")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    module = random_llama(arguments.layers, arguments.width, arguments.device)
    model = hg.attach(module)
    ids = torch.randint(module.config.vocab_size, (arguments.examples, arguments.length))
    heads = [
        hg.Head(layer, number)
        for layer in range(arguments.layers)
        for number in range(arguments.heads)
    ]
    logits_without = hook_loop(model)
    inputs = {"input_ids": ids.to(arguments.device), "use_cache": False}

    @torch.no_grad()
    def loss_without(head):
        logits = logits_without(inputs, head)[:, :-1].flatten(0, 1).float()
        return functional.cross_entropy(logits, inputs["input_ids"][:, 1:].flatten()).item()

    intact_loss = loss_without(None)
    hook_seconds, hook_damages = timed(lambda: {h: loss_without(h) - intact_loss for h in heads})
    names = [f"L{head.layer}H{head.number}" for head in heads]
    seconds, results = timed(hg.ablate, model, ids, heads=names)
    ablation = results.ablation
    gap = max(abs(hook_damages[head] - ablation.delta[head.layer][head.number]) for head in heads)
    card = torch.cuda.get_device_name() if model.device.type == "cuda" else "no GPU"
    print(f"{len(heads)} heads on {list(ids.shape)} tokens; {card}; {conditions()}")
    print(f"headgauge: {seconds:.1f} s ({ablation.runner}), noise floor {ablation.noise_floor:.0e}")
    print(
        f"hooks: {hook_seconds:.1f} s, {hook_seconds / seconds:.2f} times as long; "
        f"agrees within {gap:.0e}"
    )


if __name__ == "__main__":
    main()
