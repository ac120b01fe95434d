"""Times all measures of the weights, beside dense SVDs of the OV and QK circuits.

The dense SVDs are timed on one layer, and scaled to all.

    python benchmarks/geometry.py openai-community/gpt2
"""

import argparse

import numpy as np
import torch
from common import conditions, least_seconds, timed

import headgauge as hg


def effective_ranks(singular_values):
    """Returns the exponential of the entropy of each head's squared singular values."""
    shares = singular_values**2 / (singular_values**2).sum(1, keepdim=True)
    return torch.special.entr(shares).sum(1).exp()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    arguments = parser.parse_args()
    model = hg.attach(arguments.model)
    weights = model.weights(0).to(torch.float64)
    ov_circuits = weights.W_V[weights.kv_head_of] @ weights.W_O
    qk_circuits = weights.W_Q @ weights.W_K[weights.kv_head_of].mT
    ov_seconds, ov_svd = timed(torch.linalg.svd, ov_circuits)
    qk_seconds, _ = timed(torch.linalg.svdvals, qk_circuits)
    dense_seconds = (ov_seconds + qk_seconds) * len(model.layers)

    geometry = hg.measure_weights(model).geometry
    np.testing.assert_allclose(geometry.ov_rank[0], effective_ranks(ov_svd.S), rtol=1e-6)
    seconds = least_seconds(3, hg.measure_weights, model)
    print(f"{arguments.model}; {conditions()}")
    print(
        f"headgauge: {seconds:.2f} s; dense: {dense_seconds:.1f} s, "
        f"{dense_seconds / seconds:.1f} times as long"
    )


if __name__ == "__main__":
    main()
