"""Tests the vision transformers of timm."""

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg

pytestmark = pytest.mark.timm
NAME = "vit_tiny_patch16_224"
SHAPE = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 4}
IMAGES = torch.randn(12, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def build(**changes):
    import timm

    return tiny.sharpen(timm.create_model(NAME, num_classes=5, **SHAPE | changes))


@pytest.mark.parametrize(
    "changes", [{}, {"qkv_bias": False}, {"qk_norm": True}, {"init_values": 0.5}]
)
def test_the_sweep_the_gauge_and_the_cut(changes):
    model = build(**changes)
    attached = hg.attach(model)
    assert attached.layout.startswith("table entry timm")
    examples = oracle.examples_for(attached)
    measured = oracle.flat(hg.ablate(model, examples).ablation.delta)
    np.testing.assert_allclose(measured, oracle.flat(oracle.damages(model, examples)), atol=1e-5)
    assert oracle.distance(oracle.output(hg.regauge(model)[0]), oracle.output(model)) < 1e-4
    names = ["L0H0", "L0H1", "L0H2", "L0H3", "L1H2"]
    cut, _ = hg.prune(model, IMAGES, heads=names, refit=False)
    assert oracle.distance(oracle.output(cut), oracle.output(oracle.masked(model, names))) < 1e-5


def test_a_norm_before_the_projection_narrows_the_gauge():
    attached = hg.attach(build(scale_attn_norm=True))
    assert attached.layers[0].value_gauge == "none"
    assert "gauge" in hg.audit(attached, IMAGES).skipped


def test_a_fine_tuned_checkpoint_is_regauged_pruned_and_loaded_again():
    model = build()
    torch.save({"model": model.state_dict()}, "tuned.pt")
    options = {"ckpt": "tuned.pt", "model_args": SHAPE}
    assert hg.attach(f"timm:{NAME}", **options).spec.n_classes == 5
    hg.regauge(f"timm:{NAME}", save="gauged", **options)
    again = hg.load(f"timm:{NAME}", ckpt="gauged/model.safetensors", model_args=SHAPE)
    assert oracle.distance(oracle.output(again), oracle.output(model)) < 1e-4
    cut, results = hg.prune(f"timm:{NAME}", IMAGES, fraction=0.4, save="cut", **options)
    loaded = hg.load("cut")
    assert torch.equal(oracle.output(loaded), oracle.output(cut))
    assert (
        sum(len(x.removed) for x in hg.attach(loaded).layers) == len(results.pruning.removed) == 3
    )
    assert len(hg.prune("cut", IMAGES, fraction=0.2, save="again")[1].pruning.removed) == 1
    assert sum(len(x.removed) for x in hg.attach("again").layers) == 4


def test_a_pruned_model_keeps_the_preprocessing_of_its_tag():
    import timm

    model = timm.create_model("test_vit.r160_in1k", num_classes=5)
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "crop_pct": 0.6}  # As another tag has them.
    images = torch.randn(5, 3, 160, 160, generator=torch.Generator().manual_seed(0))
    hg.prune(model, images, heads="L0H0", refit=False, save="cut")
    settings = hg.attach("cut").spec.processor.settings
    assert (tuple(settings["mean"]), settings["crop_pct"]) == ((0.1, 0.2, 0.3), 0.6)


def test_a_checkpoint_gives_the_class_count_wherever_the_classifier_is():
    import timm

    name = "swin_tiny_patch4_window7_224"
    shape = {"img_size": 16, "embed_dim": 12, "depths": (1, 1), "num_heads": (2, 3)}
    model = tiny.sharpen(timm.create_model(name, num_classes=5, window_size=2, **shape))
    torch.save(model.state_dict(), "tuned.pt")
    loaded = hg.load(f"timm:{name}", ckpt="tuned.pt", model_args=shape | {"window_size": 2})
    assert torch.equal(loaded(IMAGES), model(IMAGES))
