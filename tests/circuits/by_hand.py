"""Edges by dense algebra on a model's own weights, with plain hooks."""

import contextlib

import oracle
import torch
from torch.nn import functional


def written(model, layer, head, ids):
    """What a head adds to the residual stream."""
    site, seen = model.sites[layer], []
    with site.out.module.register_forward_hook(lambda _, args, out: seen.append((args[0], out))):
        model.module(ids)
    (z, whole), columns = seen[0], slice(head * site.d_head, (head + 1) * site.d_head)
    own = z[..., columns] @ oracle.matrix(site.out.module)[:, columns].T
    if hasattr(site.block, "post_feedforward_layernorm"):  # Gemma and OLMo 2 norm what is added.
        norm = site.block.post_attention_layernorm
        gain = norm.weight + ("Gemma" in type(norm).__name__)
        own = own * gain / (whole.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    return own.view(*ids.shape, -1)


def with_edge(model, ids, shift, layer, head, role):
    """The logits when only this input of this head reads the stream plus `shift`.

    The whole layer gets the shifted input for that role, and of all that only the head is kept.
    """
    site, kept = model.sites[layer], {}
    linear, rows = site.rows[role].projection.module, site.rows[role].owned.flatten()
    columns = slice(head * site.d_head, (head + 1) * site.d_head)

    def shifted(_, args):
        return (args[0] + shift, *args[1:])

    def keep(name):
        return lambda _, args, out: kept.update({name: (args[0].clone(), out.clone())})

    def with_rows(_, __, out):
        out[..., rows] = kept["projected"][1][..., rows]

    def with_head(_, args):
        args[0][..., columns] = kept["z"][0][..., columns]

    rotary_key = getattr(site.attention, "kv_a_proj_with_mqa", None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(site.block.register_forward_pre_hook(shifted))
        stack.enter_context(linear.register_forward_hook(keep("projected")))
        if rotary_key:
            stack.enter_context(rotary_key.register_forward_hook(keep("latent")))
        model.module(ids)
    with contextlib.ExitStack() as stack:
        stack.enter_context(linear.register_forward_hook(with_rows))
        stack.enter_context(site.out.module.register_forward_hook(keep("z")))
        if rotary_key and role == "k":
            rank = site.attention.kv_lora_rank

            def with_rotary(_, __, out):
                return torch.cat([out[..., :rank], kept["latent"][1][..., rank:]], -1)

            stack.enter_context(rotary_key.register_forward_hook(with_rotary))
        model.module(ids)
    with site.out.module.register_forward_pre_hook(with_head):
        return model.module(ids).logits


def gpt2_circuit(module, ids, counterfactual_ids, circuit):
    """GPT-2's logits on one row, when each edge outside `circuit` carries its counterfactual.

    An edge is (source, target, input), as in results. The forward pass is written out, with no
    hook: every target adds up its own copy of the residual stream.
    """
    donors, _ = _gpt2_by_sources(module, counterfactual_ids, lambda _edge, value: value)

    def carried(edge, value):
        return value if edge in circuit else donors[edge[0]]

    return _gpt2_by_sources(module, ids, carried)[1]


def _gpt2_by_sources(module, ids, carried):
    """Each source's value and the logits, where an edge brings `carried(edge, source's value)`."""
    body, n_heads = module.transformer, module.config.n_head
    sources = {"embed": body.wte(ids) + body.wpe.weight[: ids.shape[1]]}
    biases = 0

    def stream(target, role=None):
        return biases + sum(carried((name, target, role), x) for name, x in sources.items())

    for layer, block in enumerate(body.h):
        w_o = block.attn.c_proj.weight.unflatten(0, (n_heads, -1))
        heads = {}
        for head in range(n_heads):
            name, projected = f"L{layer}H{head}", []
            for part, role in enumerate("qkv"):
                qkv = block.attn.c_attn(block.ln_1(stream(name, role)))
                projected.append(qkv.unflatten(2, (3, n_heads, -1))[:, :, part, head])
            z = functional.scaled_dot_product_attention(*projected, is_causal=True)
            heads[name] = z @ w_o[head]
        sources |= heads
        biases = biases + block.attn.c_proj.bias
        sources[f"L{layer}MLP"] = block.mlp(block.ln_2(stream(f"L{layer}MLP")))
    return sources, module.lm_head(body.ln_f(stream("output")))
