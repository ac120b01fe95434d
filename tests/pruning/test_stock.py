"""Shapes that an ordinary config can state, and checkpoints that need no code."""

import json
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers

import headgauge as hg
from headgauge.errors import Unsupported
from headgauge.models.surgery import stock

IDS = torch.randint(5, tiny.VOCAB, (40, 24), generator=torch.Generator().manual_seed(0))
SMALL = {"num_hidden_layers": 1}
NINE = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("family", "changes", "shapes"),
    [
        ("llama", NINE, {3: 3, 6: 3}),
        ("llama", {}, {2: 2, 4: 2}),  # Six heads do not divide its width.
        (
            "mistral",
            {"num_attention_heads": 12, "num_key_value_heads": 4},
            {3: 1, 4: 4, 6: 2, 8: 4, 9: 3},
        ),
        ("qwen3", {}, {2: 2}),
        ("gemma3-multimodal", {}, {2: 2}),
        ("vit", {}, {1: 1, 2: 2, 3: 3}),
    ],
)
def test_the_head_counts_that_a_config_can_state(family, changes, shapes):
    settings = {} if "multimodal" in family else SMALL | changes
    assert stock.head_shapes(hg.attach(tiny.build(family, **settings))) == shapes


@pytest.mark.parametrize("family", ["gpt2", "bert", "bloom", "t5"])
def test_other_families_say_that_they_cannot(family):
    with pytest.raises(Unsupported, match=f"ordinary {family} config cannot state fewer heads"):
        stock.head_shapes(hg.attach(tiny.build(family)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen2", {}), ("phi3", {}), ("gemma2", {"query_pre_attn_scalar": 8})],
)
def test_heads_stay_where_other_runtimes_work_out_more_from_their_number(family, changes):
    with pytest.raises(Unsupported, match=r"llama\.cpp"):
        stock.head_shapes(hg.attach(tiny.build(family, **changes)))


def test_a_head_count_that_feeds_the_arithmetic_is_refused():
    class Scaled(transformers.MistralForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].self_attn.scaling = 1 / config.num_attention_heads

    model = tiny.sharpen(Scaled(transformers.MistralConfig(**tiny.WIDE | SMALL)))
    with pytest.raises(Unsupported, match="more than shapes depends on that number"):
        stock.head_shapes(hg.attach(model))


@pytest.mark.parametrize(
    ("family", "fraction", "stated"),
    [
        ("llama", 0.5, {"num_attention_heads": 4, "head_dim": 4, "intermediate_size": 96}),
        ("phi3", 0.5, {"num_attention_heads": 4, "intermediate_size": 96}),
        ("qwen3", 0.5, {"num_attention_heads": 2, "intermediate_size": 96}),
        ("gpt2", 0.5, {"n_head": 4, "n_inner": 96}),
        ("t5", None, {"d_ff": 96}),
    ],
)
def test_a_stock_checkpoint_is_ordinary(family, fraction, stated):
    wide = {"d_ff": 128} if family == "t5" else {"intermediate_size": 128, "num_hidden_layers": 2}
    model = tiny.build(family, **wide)
    before = model.config.to_dict()
    options = {"fraction": fraction, "mlp_fraction": 0.25, "stock": True, "refit": False}
    cut, _ = hg.prune(model, IDS, **options, inplace=family == "phi3", save="cut")
    config = json.loads(Path("cut/config.json").read_text())
    assert (stated | {"model_type": family}).items() <= config.items()
    assert "auto_map" not in config and not list(Path("cut").glob("*.py"))
    assert type(cut) is type(model) and stated.items() <= cut.config.to_dict().items()
    assert family == "phi3" or model.config.to_dict() == before
    loaded = type(model).from_pretrained("cut")
    assert oracle.distance(oracle.output(loaded), oracle.output(cut)) < 1e-5


def test_listed_heads_equal_masking_or_are_refused_with_the_nearest_shape():
    model = tiny.build("llama", num_hidden_layers=2, **NINE)
    heads = "L0H0,L0H4,L0H8,L1H2,L1H3,L1H7"
    cut, _ = hg.prune(model, IDS, heads=heads, stock=True, refit=False)
    cut.save_pretrained("cut")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("cut")
    expected = oracle.output(oracle.masked(model, heads.split(",")))
    assert oracle.distance(oracle.output(loaded), expected) < 1e-5
    with pytest.raises(hg.HeadgaugeError, match="nearest shape has 6 of 9 in every layer"):
        hg.prune(model, IDS, heads="L0H0,L0H4,L0H8", stock=True)


def test_models_without_an_ordinary_config_are_refused():
    with pytest.raises(hg.HeadgaugeError, match="HomeMade is no model of the transformers"):
        hg.prune(tiny.uneven(), IDS, mlp_fraction=0.25, stock=True)
    cut, _ = hg.prune(tiny.build("llama", **SMALL), IDS, heads="L0H0,L0H4", refit=False)
    with pytest.raises(hg.HeadgaugeError, match="prune its source"):
        hg.prune(cut, IDS, fraction=0.3, stock=True)
    ratio = hg.attach(tiny.build("dinov2"))
    with pytest.raises(Unsupported, match="no setting for the width of L0MLP"):
        stock.check_neurons(ratio, ratio.mlps)
