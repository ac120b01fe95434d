"""Other ways to ablate a head. Each gives `logits(inputs, layer, head)`, intact without a layer."""

import torch

import headgauge as hg


def hook_loop(name, attached):
    model = attached.module

    def logits(inputs, layer=None, head=None):
        if layer is None:
            return model(**inputs).logits
        site = attached.sites[layer]

        def zero(_, args):
            z = args[0].clone()
            z[..., head * site.d_head : (head + 1) * site.d_head] = 0
            return (z,)

        with site.out.module.register_forward_pre_hook(zero):
            return model(**inputs).logits

    return logits


def transformer_lens(name, attached):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)

    def logits(inputs, layer=None, head=None):
        def zero(z, hook):
            z[:, :, head] = 0
            return z

        first, *_ = inputs.values()
        hooks = [] if layer is None else [(f"blocks.{layer}.attn.hook_z", zero)]
        rest = dict(list(inputs.items())[1:])
        return bridge.run_with_hooks(first, fwd_hooks=hooks, **rest)

    return logits


def nnsight(name, attached, skip=False):
    """With `skip`, the blocks before the ablated one are answered from the intact run."""
    from nnsight import NNsight

    own = hg.attach(name, device=attached.device)
    paths = {module: path for path, module in own.module.named_modules()}
    model, intact = NNsight(own.module), {}
    blocks = [model.get(paths[site.block]) for site in own.sites]
    outs = [model.get(paths[site.out.module]) for site in own.sites]
    width = own.sites[0].d_head
    options = {"use_cache": False} if own.spec.task.name == "causal" else {}

    def logits(inputs, layer=None, head=None):
        with model.trace(**inputs, **options):
            if layer is None:
                for i, block in enumerate(blocks if skip else ()):
                    intact[i] = block.output
            else:
                for i in range(layer if skip else 0):
                    blocks[i].skip(intact[i])
                outs[layer].input[..., head * width : (head + 1) * width] = 0
            found = model.output.logits.save()
        return found

    return logits


RIVALS = {
    "hooks": hook_loop,
    "transformer_lens": transformer_lens,
    "nnsight": nnsight,
    "nnsight_skipping": lambda name, attached: nnsight(name, attached, skip=True),
}
