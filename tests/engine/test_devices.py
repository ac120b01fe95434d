import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.variants.edits import zeroing
from headgauge.engine.variants.variant import Variant

ROWS = tiny.token_rows([13, 11] * 10)


def test_a_model_with_offloaded_layers_is_swept(folders):
    accelerate = pytest.importorskip("accelerate")
    expected = oracle.flat(hg.ablate(folders["gpt2"], ROWS).ablation.delta)
    model = hg.load(folders["gpt2"])
    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "drop", "ln_f", "h.0", "h.2")}
    places |= {"lm_head": "cpu", "transformer.h.1": "disk"}
    spread = accelerate.dispatch_model(model, places, offload_dir="offload")
    np.testing.assert_allclose(
        oracle.flat(hg.ablate(spread, ROWS).ablation.delta), expected, atol=1e-5
    )
    automatic = hg.ablate(folders["gpt2"], ROWS, device_map="auto").ablation
    np.testing.assert_allclose(oracle.flat(automatic.delta), expected, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert", "t5"])
def test_cuda_gives_the_numbers_of_the_cpu(family):
    on_cpu, on_gpu = (
        hg.audit(tiny.build(family), ROWS, device=d, draws=1) for d in ("cpu", "cuda")
    )
    for pick in (lambda r: r.ablation.delta, lambda r: r.geometry.ov_rank):
        np.testing.assert_allclose(oracle.flat(pick(on_gpu)), oracle.flat(pick(on_cpu)), atol=1e-4)
    assert hg.prune(tiny.build(family).cuda(), ROWS, fraction=0.5)[1].pruning.removed


@pytest.mark.gpu
def test_the_head_loop_never_waits_for_the_device():
    model = hg.attach(tiny.uneven().cuda())
    data = read_data(ROWS, model.spec, DataOptions())
    engine = Engine(model, data, choose_metrics(None, data))
    with model.evaluating():
        run = engine.runner.on(data.batch(range(4)))
        intact = run.sums()
        torch.cuda.set_sync_debug_mode("error")
        try:
            sums = [run.sums(Variant(zeroing(model, [head]))) for head in engine.heads]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(not torch.equal(found, intact) for found in sums)
