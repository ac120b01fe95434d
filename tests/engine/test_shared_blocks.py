"""A block that runs several times has values of its own in each use."""

import itertools

import pytest
import tiny
import torch
import transformers

import headgauge as hg
from headgauge.probes.patterns import layer_patterns

IDS = torch.stack(tiny.token_rows([9] * 4))
N_USES = 3


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.AlbertConfig(
        vocab_size=tiny.VOCAB,
        embedding_size=16,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=N_USES,
        num_attention_heads=4,
        initializer_range=0.3,
        attn_implementation="eager",
    )
    return transformers.AlbertForSequenceClassification(config).eval()


def run(model, change):
    """Returns the output, with `change(use, z)` in place of the output of head 1."""
    uses = itertools.count()

    def hook(_, args):
        z = args[0].clone()
        z[..., 8:16] = change(next(uses), args[0][..., 8:16])
        return z

    dense = model.albert.encoder.albert_layer_groups[0].albert_layers[0].attention.dense
    with torch.no_grad(), dense.register_forward_pre_hook(hook):
        return model(IDS, output_attentions=True)


def test_every_use_is_recorded(model):
    seen = {}
    patterns = run(model, seen.setdefault).attentions
    recording = hg.record(model, IDS, heads=["L0H1"])
    assert list(recording) == ["L0H1", "L0H1@1", "L0H1@2"]
    for use, head in enumerate(recording.values()):
        assert torch.allclose(head.z, seen[use], atol=1e-5)
        assert torch.allclose(head.pattern, patterns[use][:, 1], atol=1e-5)
    attached = hg.attach(model)
    with attached.evaluating():
        [(_, mean)] = layer_patterns(attached, {"input_ids": IDS})
    assert torch.allclose(mean, torch.stack(patterns).mean(0), atol=1e-5)


def test_each_use_is_replaced_by_its_own_mean(model):
    seen, labels = {}, torch.tensor([0, 1, 1, 0])
    intact = run(model, seen.setdefault).logits
    ablated = run(model, lambda use, _: seen[use].mean((0, 1))).logits
    loss = torch.nn.functional.cross_entropy
    delta = hg.ablate(model, [{"input_ids": IDS, "labels": labels}], mode="mean").ablation.delta
    expected = loss(ablated, labels) - loss(intact, labels)
    assert delta[0][1] == pytest.approx(expected.item(), abs=1e-5)
