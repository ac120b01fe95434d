import subprocess
import sys

import conformance
import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


@every_family
def test_extracted_weights_rebuild_the_heads_and_a_wrong_slice_shows(family):
    conformance.weights_rebuild_the_heads(tiny.build(family))
    conformance.a_wrong_slice_does_not(tiny.build(family))


@every_family
def test_the_fast_sweep_equals_zeroing_each_head_in_a_copy(family):
    conformance.the_sweep_equals_zeroed_weights(tiny.build(family))


@every_family
def test_discovery_finds_the_layout_of_the_table(family):
    conformance.discovery_finds_the_same(tiny.build(family))


@every_family
def test_gauges_and_cutting_work_as_the_manual_says(family, tmp_path):
    assert conformance.row(family, tmp_path / "cut") in conformance.PAGE.read_text()


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "vit", "t5"])
def test_eager_and_sdpa_attention_give_the_same_map(family):
    maps = []
    for implementation in ("eager", "sdpa"):
        model = tiny.build(family, attn_implementation=implementation)
        examples = oracle.examples_for(hg.attach(model))
        maps.append(oracle.flat(hg.ablate(model, examples).ablation.delta))
    np.testing.assert_allclose(*maps, atol=1e-5)
    assert np.abs(maps[0]).max() > 1e-2


@pytest.mark.parametrize("family", ["gpt2", "llama", "phi3", "bert", "vit"])
def test_a_model_without_its_task_head_is_swept_on_its_embedding(family):
    base = tiny.build(family).base_model
    examples = oracle.examples_for(hg.attach(base))
    ablation = hg.ablate(base, examples).ablation
    assert ablation.metric.name == "cosine"
    expected = oracle.flat(oracle.damages(base, examples))
    np.testing.assert_allclose(oracle.flat(ablation.delta), expected, atol=1e-5)


LOAD_AGAIN = """
import sys, torch, headgauge as hg
for folder in sys.argv[1:]:
    model = hg.attach(folder)
    torch.save(model.run(model.example).detach(), folder + ".pt")
"""


def test_a_fresh_process_loads_every_cut_family(tmp_path):
    cut = [f for f in tiny.FAMILIES if f"| {f} |" in (page := conformance.PAGE.read_text())]
    cut = [f for f in cut if page.split(f"| {f} |")[1].split("\n")[0].endswith("yes |")]
    expected = {}
    for family in cut:
        attached = hg.attach(model := tiny.build(family))
        names = conformance.uneven_heads(attached)
        examples = oracle.examples_for(attached, (13, 11, 12) * 5)
        hg.prune(attached, examples, heads=names, refit=False, save=family)
        expected[family] = oracle.output(oracle.masked(model, names))
    subprocess.run([sys.executable, "-c", LOAD_AGAIN, *cut], check=True)
    assert len(cut) > 30
    for family in cut:
        assert oracle.distance(torch.load(f"{family}.pt").double(), expected[family]) < 1e-5, family
