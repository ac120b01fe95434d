"""All weight measures beside dense SVDs of the OV and QK circuits, which are timed on one layer.

python benchmarks/geometry.py openai-community/gpt2
"""

import sys

import numpy as np
import torch
from common import conditions, timed

import headgauge as hg

model = hg.attach(sys.argv[1])
weights = model.weights(0).to(torch.float64)
circuits = [
    weights.W_V[weights.kv_head_of] @ weights.W_O,
    weights.W_Q @ weights.W_K[weights.kv_head_of].mT,
]
dense_ov, (_, sigma, _) = timed(torch.linalg.svd, circuits[0])
dense_qk, _ = timed(torch.linalg.svdvals, circuits[1])
ours, results = min((timed(hg.measure_weights, model) for _ in range(3)), key=lambda run: run[0])
ranks = torch.special.entr(sigma**2 / (sigma**2).sum(1, keepdim=True)).sum(1).exp()
np.testing.assert_allclose(results.geometry.ov_rank[0], ranks, rtol=1e-6)
dense = (dense_ov + dense_qk) * len(model.layers)
print(f"{sys.argv[1]}; {conditions()}")
print(f"headgauge: {ours:.2f} s; dense: {dense:.1f} s, {dense / ours:.1f} times as long")
