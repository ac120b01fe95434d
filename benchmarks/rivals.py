"""Ablates heads without headgauge, as its users otherwise would, and times that.

Each rival takes an attached model. It returns `logits_without(inputs, head)`, which runs the model
with that head zeroed, or intact if `head` is None.
"""

from functools import partial

import torch
from common import timed
from torch.nn import functional

import headgauge as hg


def hook_loop(model):
    """Zeroes the head with a plain PyTorch hook on the output projection."""

    def logits_without(inputs, head):
        if head is None:
            return model.module(**inputs).logits
        site = model.sites[head.layer]

        def zero(_module, args):
            z = args[0].clone()
            z[..., _coordinates(head, site.d_head)] = 0
            return (z,)

        with site.out.module.register_forward_pre_hook(zero):
            return model.module(**inputs).logits

    return logits_without


def transformer_lens(model):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(model.name, device="cpu", dtype=torch.float32)

    def logits_without(inputs, head):
        def zero(z, hook):
            z[:, :, head.number] = 0
            return z

        hooks = [] if head is None else [(f"blocks.{head.layer}.attn.hook_z", zero)]
        (_, main_input), *other_inputs = inputs.items()
        return bridge.run_with_hooks(main_input, fwd_hooks=hooks, **dict(other_inputs))

    return logits_without


def nnsight(model, *, skip=False):
    """With `skip`, the blocks before the ablated one are answered from the last intact run."""
    from nnsight import NNsight

    copy = hg.attach(model.name, device=model.device)  # nnsight leaves its hooks on the module.
    paths = {module: path for path, module in copy.module.named_modules()}
    wrapped = NNsight(copy.module)
    blocks = [wrapped.get(paths[site.block]) for site in copy.sites]
    projections = [wrapped.get(paths[site.out.module]) for site in copy.sites]
    d_head = copy.sites[0].d_head
    options = {"use_cache": False} if copy.spec.task.causal else {}
    intact_outputs = {}

    def logits_without(inputs, head):
        with wrapped.trace(**inputs, **options):
            if head is None:
                for layer, block in enumerate(blocks if skip else ()):
                    intact_outputs[layer] = block.output
            else:
                for layer in range(head.layer if skip else 0):
                    blocks[layer].skip(intact_outputs[layer])
                projections[head.layer].input[..., _coordinates(head, d_head)] = 0
            logits = wrapped.output.logits.save()
        return logits

    return logits_without


def _coordinates(head, d_head):
    return slice(head.number * d_head, (head.number + 1) * d_head)


RIVALS = {
    "hooks": hook_loop,
    "transformer_lens": transformer_lens,
    "nnsight": nnsight,
    "nnsight_skipping": partial(nnsight, skip=True),
}


def one_head_of_each_layer(model):
    """Returns the heads on which a rival is timed. Their numbers vary from layer to layer."""
    return [hg.Head(i, 5 * i % layer.n_heads) for i, layer in enumerate(model.layers)]


@torch.no_grad()
def run_rival(logits_without, batches, heads, device):
    """Returns the seconds that all the ablations take, and each head's summed damage."""

    def loss_without(head, inputs, batch):
        return _summed_loss(logits_without(inputs, head), batch)

    total_seconds = 0.0
    damages = dict.fromkeys(heads, 0.0)
    for batch in batches:
        inputs = {key: tensor.to(device) for key, tensor in batch.inputs.items()}
        intact_loss = loss_without(None, inputs, batch)
        for head in heads:
            seconds, loss = timed(loss_without, head, inputs, batch)
            total_seconds += seconds
            damages[head] += loss - intact_loss
    return total_seconds, damages


def _summed_loss(logits, batch):
    """Returns the summed cross-entropy, or with distractors minus the summed logit difference."""
    is_scored = batch.masks["main"].to(logits.device)
    targets = batch.targets.to(logits.device)
    if batch.distractors is None:
        scored_targets = targets.where(is_scored, -100).flatten()
        loss = functional.cross_entropy(logits.flatten(0, -2), scored_targets, reduction="sum")
        return loss.item()
    wrong_and_right = torch.stack([batch.distractors.to(logits.device), targets], dim=-1)
    return -logits.gather(-1, wrong_and_right)[is_scored].diff().sum().item()
