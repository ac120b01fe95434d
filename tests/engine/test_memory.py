"""A batch that does not fit is halved in every pass, and the numbers stay the same."""

import numpy as np
import oracle
import pytest
import tiny
import torch

import headgauge as hg

ROWS = tiny.token_rows([13, 11, 12] * 5)
CALLS = {
    "audit": lambda m: hg.audit(m, ROWS[:5], draws=1, mode="mean").to_frame().select_dtypes(float),
    "noise floor": lambda m: (
        hg.ablate(m, ROWS, dtype="bfloat16", heads="L0H0").ablation.noise_floor
    ),
    "exact": lambda m: oracle.flat(hg.ablate(m, ROWS, exact=6).ablation.high),
    "record": lambda m: hg.record(m, ROWS)["L1H1"].pattern,
    "prune": lambda m: oracle.output(hg.prune(m, ROWS * 2, fraction=0.25)[0]),
}


def with_room_for(rows, failure):
    model = tiny.build("gpt2", num_hidden_layers=2)

    def small_device(_, args):
        if args[0].shape[:2].numel() > rows:
            raise failure

    model.transformer.h[0].mlp.register_forward_pre_hook(small_device)
    return model


@pytest.mark.parametrize("name", CALLS)
def test_every_pass_halves_its_batch(name):
    mps = RuntimeError("MPS backend out of memory")
    failure = mps if name == "record" else torch.OutOfMemoryError("CUDA out of memory")
    whole, halved = (CALLS[name](with_room_for(n, failure)) for n in (10**6, 50))
    np.testing.assert_allclose(halved, whole, atol=0.02 if name == "noise floor" else 1e-3)


CPU_FAILURE = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 GB")


@pytest.mark.parametrize(
    "failure", [torch.OutOfMemoryError("CUDA out of memory"), CPU_FAILURE, MemoryError()]
)
@pytest.mark.parametrize("rows", [0, 12], ids=["when attaching", "on the data"])
def test_one_example_that_does_not_fit_is_explained(failure, rows):
    with pytest.raises(hg.HeadgaugeError, match=r"one example do not fit.*seq_len="):
        hg.ablate(with_room_for(rows, failure), ROWS, discover=not rows)


@pytest.mark.parametrize("shape", ["100000000000x64", "64x64"])
def test_a_latency_shape_that_does_not_fit_is_named(shape):
    with pytest.raises(hg.HeadgaugeError, match=f"latency_shape='{shape}' does not fit in memory"):
        hg.prune(with_room_for(1000, CPU_FAILURE), ROWS, fraction=0.25, latency_shape=shape)
