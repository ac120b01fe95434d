"""Answers by another route: whole forward passes on one example at a time, with weights zeroed."""

import copy

import numpy as np
import tiny
import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

import headgauge as hg


def examples_for(attached, lengths=(11, 7, 13, 9, 11)):
    """A dict for each example, with labels where the task has them. Lengths differ."""
    generator, task, found = torch.Generator().manual_seed(1), attached.spec.task.name, []
    for ids in tiny.token_rows(lengths):
        example = {
            key: ids[None]
            if key == "input_ids"
            else torch.randn(like[:1].shape, generator=generator)
            for key, like in attached.example.items()
            if key != "decoder_input_ids"
        }
        labels = {
            "masked": ids.roll(1).where(torch.arange(len(ids)) % 3 == 0, -100)[None],
            "seq2seq": ids.flip(0)[None, 2:],
            "classify": ids[:1] % (attached.spec.n_classes or 1),
        }
        found.append(example | ({"labels": labels[task]} if task in labels else {}))
    return found


@torch.no_grad()
def loss(model, examples, task):
    total, count = 0.0, 0
    for example in examples:
        inputs = dict(example)
        labels = inputs["labels"] if task == "seq2seq" else inputs.pop("labels", None)
        logits = model(**inputs).logits if hasattr(model, "config") else model(*inputs.values())
        if task == "causal":
            logits, labels = logits[:, :-1], inputs["input_ids"][:, 1:]
        flat = logits.reshape(-1, logits.shape[-1]).double()
        total += float(functional.cross_entropy(flat, labels.flatten(), reduction="sum"))
        count += int((labels >= 0).sum())
    return total / count


def matrix(linear):
    """A view of the weight as (out, in). GPT-2's Conv1D stores it the other way round."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def head_size(model, site):
    """From the nearest configuration around the site. A model without one is taken on trust."""
    around = (m for m in model.modules() if hasattr(m, "config") and site.out.module in m.modules())
    config = [None, *(m.config for m in around)][-1]
    if not hasattr(config, "num_attention_heads"):
        return site.d_head
    stated = (getattr(config, name, None) for name in ("v_head_dim", "d_kv", "head_dim"))
    return next(filter(None, stated), config.hidden_size // config.num_attention_heads)


@torch.no_grad()
def zero_head(site, head, d_head=None):
    matrix(site.out.module).split(d_head or site.d_head, dim=1)[head].zero_()


@torch.no_grad()
def damages(model, examples):
    """`[layer][head]`, from zeroing each head's rows of W_O in a copy."""
    attached = hg.attach(copy.deepcopy(model))
    task, found = attached.spec.task.name, []

    def score():
        if task != "embed":
            return loss(attached.module, examples, task)
        return torch.cat([attached.run(example) for example in examples]).double()

    intact = score()
    for site in attached.sites:
        row, original = [], site.out.module.weight.clone()
        d_head = head_size(attached.module, site)
        for head in range(matrix(site.out.module).shape[1] // d_head):
            zero_head(site, head, d_head)
            if task == "embed":
                row.append(float((1 - functional.cosine_similarity(score(), intact)).mean()))
            else:
                row.append(score() - intact)
            site.out.module.weight.copy_(original)
        found.append(np.array(row))
    return found


def masked(model, names):
    """A copy with the rows of W_O of the named heads zeroed."""
    attached = hg.attach(copy.deepcopy(model))
    for site in attached.sites:
        for place, number in enumerate(site.heads):
            if f"{site.name}H{number}" in names:
                zero_head(site, place, head_size(attached.module, site))
    return attached.module


@torch.no_grad()
def output(model, inputs=None):
    attached = hg.attach(model)
    return attached.run(inputs or attached.example).double()


def distance(a, b):
    return float((a - b).norm() / b.norm())


def flat(per_layer):
    return np.concatenate([np.ravel(row) for row in per_layer])


def state_of(model):
    """All that a call must leave as it was."""
    hooks = [
        (len(m._forward_hooks), len(m._forward_pre_hooks), m.training, sorted(vars(m)))
        for m in model.modules()
    ]
    return hooks, {
        k: (t.dtype, t.double().numpy().tobytes()) for k, t in model.state_dict().items()
    }
