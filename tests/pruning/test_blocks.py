"""Whole layers and blocks go: equal to skipping them, at no cost in time, under their old names."""

import copy
from pathlib import Path

import conformance
import oracle
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import headgauge as hg
from headgauge.errors import Unsupported
from headgauge.models.attached.points import Point
from headgauge.pruning.blocks import most_blocks, removable_blocks
from headgauge.pruning.choosing.depth import BlockOrder, best_block_count
from headgauge.pruning.draft import Draft
from headgauge.pruning.plan import Plan
from headgauge.pruning.shipping.surgery import pruned_copy
from headgauge.pruning.units import joined

IDS = torch.stack(tiny.token_rows([24] * 30))


def skipping(model, names):
    """A copy in which hooks make the named blocks hand on their input."""
    attached = hg.attach(copy.deepcopy(model))
    for block in (block.module for block in attached.blocks if block.name in names):
        entering = []

        def keep(_module, args, kwargs, entering=entering):
            entering.append((args[0] if args else kwargs["hidden_states"]).clone())

        def hand_on(_module, _args, output, entering=entering):
            return (entering.pop(), *output[1:]) if isinstance(output, tuple) else entering.pop()

        block.register_forward_pre_hook(keep, with_kwargs=True)
        block.register_forward_hook(hand_on)
    with torch.no_grad():
        return attached.run(attached.example).double()


def without_first_blocks(model, *, stock):
    """Cuts the earliest block that may go in each list, which moves all that follow."""
    attached = hg.attach(model)
    firsts = {}
    for block in removable_blocks(attached, range(len(attached.sites))):
        firsts.setdefault(attached.blocks[block.point.layer].site.block_list, block.removal)
    draft = Draft(attached, joined(*firsts.values()))
    return pruned_copy(draft, (), stock=stock), draft.removed_block_names


def generates_alike_with_a_cache(model):
    example = oracle.examples_for(hg.attach(model))[0]
    with_cache, without = (conformance._generated(model, example, use) for use in (True, False))
    return torch.allclose(with_cache, without, atol=1e-3)


# The first block of these differs from the rest, so it stays.
SECOND = {"modernbert": ["L1"], "t5": ["dec.L1"]}
FIRST = {"clip": ["text.L0", "vision.L0"], "siglip": ["text.L0", "vision.L0"]}
FIRST |= {"bart": ["enc.L0", "dec.L0"], "whisper": ["enc.L0", "dec.L0"]}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_shallower_stock_model_loads_with_transformers_alone(family):
    model = tiny.build(family)
    before = model.config.to_dict()
    cut, names = without_first_blocks(model, stock=True)
    assert names == (FIRST | SECOND).get(family, ["L0"]) and model.config.to_dict() == before
    cut.module.save_pretrained("cut")
    loaded, problems = type(model).from_pretrained("cut", output_loading_info=True)
    assert not any(problems.values()) and not [*Path("cut").glob("*.py")]
    assert oracle.distance(oracle.output(loaded), skipping(model, names)) < 1e-5
    if cut.spec.task.name in ("causal", "seq2seq"):
        assert generates_alike_with_a_cache(cut.module)


def test_settings_for_each_layer_follow_and_lists_that_only_look_so_stay():
    cut, _ = without_first_blocks(tiny.build("gemma3", eos_token_id=[2, 7, 9, 11]), stock=True)
    config = cut.module.config
    assert config.layer_types == ["full_attention", "sliding_attention", "full_attention"]
    assert (config.num_hidden_layers, config.eos_token_id) == (3, [2, 7, 9, 11])


def test_blocks_that_compute_with_their_place_go_only_from_the_end():
    model = hg.attach(tiny.build("gpt2", scale_attn_by_inverse_layer_idx=True))
    assert [block.point.layer for block in removable_blocks(model, [0, 1, 2])] == [2]


def test_each_kind_of_attention_keeps_a_block():
    hybrid = hg.attach(tiny.build("qwen3_5"))
    assert [block.point.layer for block in most_blocks(removable_blocks(hybrid, [0, 1]))] == [
        3,
        2,
        0,
    ]
    with pytest.raises(Unsupported, match="No stack has a block"):
        removable_blocks(hg.attach(tiny.build("gpt2", num_hidden_layers=1)), [0])


def with_idle_block(model, place, *, constant=True):
    """Makes a block of GPT-2 add only a constant, or nothing."""
    with torch.no_grad():
        for layer in (
            model.transformer.h[place].attn.c_proj,
            model.transformer.h[place].mlp.c_proj,
        ):
            layer.weight.zero_(), layer.bias.mul_(constant)
    return model


@pytest.mark.parametrize("stock", [False, True])
def test_an_idle_block_goes_first_and_a_bias_takes_over_its_constant(stock, steady_clock):
    model = with_idle_block(tiny.build("gpt2", n_inner=40), 1)
    speedup = steady_clock(model) / (steady_clock(model) - steady_clock(model.transformer.h[1]))
    cut, results = hg.prune(model, IDS, speedup=speedup - 0.002, stock=stock, save="cut")
    assert results.pruning.removed_blocks == ("L1",) and len(cut.transformer.h) == 2
    assert results.pruning.removed_neurons == (0, 40, 0) and results.pruning.after.heads == 8
    assert oracle.distance(oracle.output(cut), oracle.output(model)) < 1e-2
    assert oracle.distance(skipping(model, ["L1"]), oracle.output(model)) > 5e-2
    assert "The block L1 is gone whole" in " ".join(repr(results).split())
    loaded = transformers.AutoModelForCausalLM.from_pretrained("cut", trust_remote_code=not stock)
    assert [layer.name for layer in hg.attach(loaded).layers] == ["L0", "L1" if stock else "L2"]


def test_a_block_goes_later_once_the_one_that_could_stand_in_for_it_is_gone():
    blocks = removable_blocks(hg.attach(tiny.build("gpt2", num_hidden_layers=4)), range(4))

    def distance_without(removal):
        gone = {point.layer for point in removal}
        return sum([5, 1, 2, 3][layer] for layer in gone) + 10 * ({1, 2} <= gone)

    order = BlockOrder(blocks, distance_without)
    assert [block.point.layer for block in order.first(9)] == [1, 3, 0]


@pytest.mark.parametrize("best", [0, 1, 3, 5])
def test_depths_are_tried_until_one_is_clearly_worse(best):
    tried = []
    assert best_block_count(0, 5, lambda n: tried.append(n) or 1 + abs(n - best)) == best
    assert tried == [*range(min(best + 2, 6))]


def test_heads_keep_their_names_through_two_cuts_of_blocks(steady_clock):
    model = tiny.build("gpt2", num_hidden_layers=4)
    for place in (1, 2):
        with_idle_block(model, place, constant=False)
    hg.prune(model, IDS, heads="L3H1", refit=False, save="first")
    _, results = hg.prune("first", IDS, speedup=1.2, refit=False, save="second")
    (gone,) = results.pruning.removed_blocks
    twice, results = hg.prune("second", IDS, speedup=1.3, refit=False, save="third")
    assert {gone, *results.pruning.removed_blocks} == {"L1", "L2"}
    layers = hg.attach("third").layers
    assert [layer.name for layer in layers] == ["L0", "L3"] and 1 in layers[1].removed
    assert generates_alike_with_a_cache(twice)


def test_a_model_of_your_own_loses_a_block_in_place_and_loads_from_its_file():
    model = tiny.uneven()
    attached, expected = hg.attach(model), skipping(model, ["L1"])
    with torch.no_grad():
        for layer in (model.blocks[1].attn.wo, model.blocks[1].mlp[2]):
            layer.weight.zero_(), layer.bias.zero_()
    with pytest.MonkeyPatch.context() as patch:
        draft = Draft(attached, removable_blocks(attached, [0, 1, 2])[1].removal)
        patch.setattr("headgauge.api.pruning.make_plan", lambda *_: Plan(draft))
        hg.prune(attached, IDS, speedup=1.2, inplace=True, save="cut")
    Path("net.py").write_text("from tiny import uneven")
    loaded = hg.load("net.py:uneven", ckpt="cut/model.safetensors")
    for pruned in (attached, hg.attach(loaded)):
        assert [layer.name for layer in pruned.layers] == ["L0", "L2"]
        assert oracle.distance(oracle.output(pruned.module), expected) < 1e-5


def test_tensors_keep_their_dtypes_when_their_block_moves(steady_clock):
    model = with_idle_block(tiny.build("gpt2").bfloat16(), 1)
    model.transformer.h[2].ln_1.float().weight.data += 1e-4
    model.save_pretrained("source")
    hg.prune("source", IDS, speedup=1.3, refit=False, stock=True, save="cut")
    source, cut = (load_file(f"{name}/model.safetensors") for name in ("source", "cut"))
    assert torch.equal(cut["transformer.h.1.ln_1.weight"], source["transformer.h.2.ln_1.weight"])


def test_the_heads_that_time_words_keep_their_block_and_follow_it():
    model = tiny.build("whisper", decoder_layers=3)
    model.generation_config.alignment_heads = [[1, 2], [2, 0]]
    attached = hg.attach(model)
    blocks = removable_blocks(attached, range(len(attached.sites)))
    assert [attached.blocks[b.point.layer].name for b in blocks] == ["enc.L0", "enc.L1", "dec.L0"]
    cut, _ = without_first_blocks(model, stock=False)
    assert cut.module.generation_config.alignment_heads == [[0, 2], [1, 0]]


@pytest.mark.parametrize("family", ["gpt2", "llama", "phi3", "distilbert", "bert", "vit", "bart"])
def test_emptied_layers_equal_zeroing_and_multiply_nothing(family, monkeypatch):
    attached = hg.attach(model := tiny.build(family))
    gone = {
        Point(1, "z"): range(len(attached.sites[1].heads)),
        Point(0, "mlp"): range(attached.mlps[0].reader.n_in),
    }
    zeroed = hg.attach(copy.deepcopy(model))
    with torch.no_grad():
        for point in gone:
            zeroed.reader(point).module.weight.zero_()
    pruned_copy(Draft(attached, gone), ("z", "mlp"), stock=False).module.save_pretrained("cut")
    cut = hg.attach("cut")
    assert oracle.distance(oracle.output(cut.module), oracle.output(zeroed.module)) < 1e-5
    assert len(cut.mlps) == len(attached.mlps) - 1
    if cut.spec.task.name in ("causal", "seq2seq"):
        assert generates_alike_with_a_cache(cut.module)

    calls, attend = [], functional.scaled_dot_product_attention
    monkeypatch.setattr(
        functional,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(1) or attend(*a, **k),
    )
    cut.run(cut.example)
    assert len(calls) == len(attached.sites) - 1


def test_a_model_with_emptied_layers_and_lost_blocks_can_be_studied(speaker):
    attached = hg.attach(speaker)
    gone = {Point(2, "z"): range(4), Point(0, "mlp"): range(attached.mlps[0].reader.n_in)}
    draft = Draft(attached, joined(gone, removable_blocks(attached, [0, 1, 2])[1].removal))
    cut = pruned_copy(draft, ("z", "mlp"), stock=False)
    examples = oracle.examples_for(cut)
    delta = oracle.flat(hg.ablate(cut, examples).ablation.delta)[:4]
    masked = (oracle.masked(cut.module, [f"L0H{head}"]) for head in range(4))
    intact = oracle.loss(cut.module, examples, "causal")
    assert delta == pytest.approx(
        [oracle.loss(m, examples, "causal") - intact for m in masked], abs=1e-4
    )
    assert hg.trace(cut, batches=1, steps=2).circuit.edges


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert-bare"])
def test_a_stock_model_loses_blocks_and_neurons_together(family, steady_clock):
    model = tiny.build(family, num_hidden_layers=4)
    examples = oracle.examples_for(hg.attach(model), (13, 11, 12) * 6)
    options = {"speedup": 2.2, "refit": False, "stock": True, "save": "cut"}
    cut, results = hg.prune(model, examples, **options)
    found = results.pruning
    assert found.removed_blocks and 0 < min(found.removed_neurons) < max(found.removed_neurons)
    loaded, problems = type(model).from_pretrained("cut", output_loading_info=True)
    assert not any(problems.values()) and not [*Path("cut").glob("*.py")]
    assert oracle.distance(oracle.output(loaded), oracle.output(cut)) < 1e-6


def test_t5_keeps_an_encoder_as_deep_as_its_decoder_so_that_it_can_write():
    model = hg.attach(tiny.build("t5", num_layers=4, num_decoder_layers=2))
    blocks = removable_blocks(model, range(len(model.sites)))
    names = [model.blocks[block.point.layer].name for block in blocks]
    assert names == ["enc.L2", "enc.L3", "dec.L1"]
    shallow = pruned_copy(Draft(model, joined(*(b.removal for b in blocks[:2]))), (), stock=True)
    assert generates_alike_with_a_cache(shallow.module)
