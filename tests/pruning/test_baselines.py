"""The simple methods remove the very heads that their definitions name."""

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg

IDS = torch.stack(tiny.token_rows([24] * 10))
# Grouped queries are only zeroed here, so that each head can go on its own.
both_layouts = pytest.mark.parametrize(("family", "keep_shape"), [("gpt2", False), ("llama", True)])


def removed(model, method, fraction, data=IDS, **options):
    _, results = hg.prune(model, data, fraction=fraction, method=method, refit=False, **options)
    return set(results.pruning.removed)


def lowest(scores, fraction):
    scores = np.asarray(scores)
    first = np.argsort(scores, axis=None)[: round(fraction * scores.size)]
    return {f"L{layer}H{head}" for layer, head in np.argwhere(np.ones(scores.shape))[first]}


def values_and_outputs(model):
    """`W_V` and `W_O` of each query head, as `[layer, head]`, from the stored tensors."""
    stored = {name: tensor.double().numpy() for name, tensor in model.state_dict().items()}
    if model.config.model_type == "gpt2":
        w_v = [np.hsplit(stored[f"transformer.h.{i}.attn.c_attn.weight"], 12)[8:] for i in range(3)]
        w_o = [np.vsplit(stored[f"transformer.h.{i}.attn.c_proj.weight"], 4) for i in range(3)]
        return np.array(w_v), np.array(w_o)
    w_v = [np.hsplit(stored[f"model.layers.{i}.self_attn.v_proj.weight"].T, 2) for i in range(3)]
    w_o = [np.vsplit(stored[f"model.layers.{i}.self_attn.o_proj.weight"].T, 8) for i in range(3)]
    return np.repeat(w_v, 4, axis=1), np.array(w_o)


@both_layouts
@pytest.mark.parametrize("fraction", [0.25, 0.5])
def test_norm_removes_the_smallest_output_matrices(family, keep_shape, fraction):
    model = tiny.build(family)
    norms = np.linalg.norm(values_and_outputs(model)[1], axis=(2, 3))
    assert removed(model, "norm", fraction, keep_shape=keep_shape) == lowest(norms, fraction)


@both_layouts
@pytest.mark.parametrize("fraction", [0.25, 0.5])
def test_similarity_removes_the_heads_that_read_most_like_their_layer(family, keep_shape, fraction):
    model = tiny.build(family)
    w_v, w_o = values_and_outputs(model)
    reads = np.linalg.svd(w_v @ w_o)[0][..., 0]
    cosines = np.abs(reads @ reads.swapaxes(1, 2))
    to_the_others = (cosines.sum(2) - 1) / (cosines.shape[2] - 1)
    found = removed(model, "similarity", fraction, keep_shape=keep_shape)
    assert found == lowest(-to_the_others, fraction)


@both_layouts
def test_ablation_removes_the_least_damaging_heads_on_the_calibration_data(family, keep_shape):
    model = tiny.build(family)
    *on_either, elsewhere = (oracle.damages(model, [{"input_ids": row[None]}]) for row in IDS[:3])
    # Copies stay together, so those of one row choose, and those of the other are held back.
    data = {"data": IDS[:2].repeat(5, 1), "eval_data": IDS[2].repeat(4, 1)}
    found = removed(model, "ablation", 0.25, **data, keep_shape=keep_shape)
    [damages] = [damages for damages in on_either if found == lowest(damages, 0.25)]
    assert found not in (lowest(np.abs(damages), 0.25), lowest(elsewhere, 0.25))


def test_random_follows_the_seed_and_nothing_else():
    model = hg.attach(tiny.build("gpt2"))
    draws = [frozenset(removed(model, "random", 0.5, seed=seed)) for seed in range(4)]
    assert len(set(draws)) == 4 and {len(draw) for draw in draws} == {6}
    other_weights = tiny.build("gpt2", seed=1)
    assert removed(other_weights, "random", 0.5, IDS.flip(1), seed=2) == draws[2]
