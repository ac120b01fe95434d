import numpy as np
import oracle
import pytest
import tiny

import headgauge as hg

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
