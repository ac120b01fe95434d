"""The weight measures agree with dense algebra on whole circuits."""

import numpy as np
import oracle
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies
from scipy import linalg, stats

import headgauge as hg
from headgauge.geometry.layer import measure_layer


def random_layer(seed, n_kv_heads=3, group=2, d_model=17, d_head=5):
    random = np.random.default_rng(seed)
    n_heads = n_kv_heads * group
    shapes = {
        "W_V": (n_kv_heads, d_model, d_head),
        "W_O": (n_heads, d_head, d_model),
        "W_Q": (n_heads, d_model, 7),
        "W_K": (n_kv_heads, d_model, 7),
    }
    tensors = {name: torch.from_numpy(random.normal(size=shape)) for name, shape in shapes.items()}
    return hg.LayerWeights(**tensors, kv_head_of=torch.arange(n_heads) // group)


def pairwise(items, function):
    return [[function(a, b) for b in items] for a in items]


def rank(matrix):
    return np.exp(stats.entropy(linalg.svdvals(matrix) ** 2))


def dense(weights, trip, z):
    """Returns every measure, worked out from whole circuits."""
    v, o, q, k = (getattr(weights, f"W_{role}").numpy() for role in "VOQK")
    ov, qk = v[weights.kv_head_of.numpy()] @ o, q @ k[weights.kv_head_of.numpy()].swapaxes(1, 2)

    def cosines(matrices, side):
        tops = [linalg.svd(m)[0][:, 0] if side == "left" else linalg.svd(m)[2][0] for m in matrices]
        return pairwise(tops, lambda a, b: abs(a @ b))

    def frobenius(a, b):
        return (a * b).sum() / linalg.norm(a) / linalg.norm(b)

    eigenvalues = [linalg.eigvals(trip[0] @ circuit @ trip[1]) for circuit in ov]
    measures = {
        "value_rank": [*map(rank, v)],
        "ov_rank": [*map(rank, ov)],
        "qk_rank": [*map(rank, qk)],
        "output_norm": [*map(linalg.norm, o)],
        "copying_score": [e.sum().real / np.abs(e).sum() for e in eigenvalues],
        "output_direction_cosine": cosines(o, "right"),
        "ov_signature_cosine": cosines(ov, "left"),
        "ov_write_cosine": cosines(ov, "right"),
        "response_signature_cosine": cosines(z @ o, "right"),
        "ov_circuit_similarity": pairwise(ov, frobenius),
        "qk_circuit_similarity": pairwise(qk, frobenius),
    }
    for name, spaces in (("value", v), ("output", o.swapaxes(1, 2))):
        angles = np.array(pairwise(spaces, linalg.subspace_angles))
        measures[f"{name}_overlap"] = (np.cos(angles) ** 2).mean(2)
        measures[f"{name}_angle"] = np.degrees(angles.min(2))
    return measures


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(strategies.integers(0, 10_000), strategies.integers(1, 3), strategies.integers(1, 3))
def test_every_measure_equals_dense_float64_algebra(seed, n_kv_heads, group):
    weights, random = random_layer(seed, n_kv_heads, group), np.random.default_rng([seed, 1])
    embed, unembed = random.normal(size=(23, 17)), random.normal(size=(17, 23))
    z = random.normal(size=(n_kv_heads * group, 29, 5))
    trip, moment = torch.from_numpy(unembed @ embed), torch.from_numpy(z.swapaxes(1, 2) @ z)
    measures = measure_layer(weights, round_trip=trip, moment=moment).measures
    expected = dense(weights, (embed, unembed), z)
    assert measures.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(
            measures[name], values, atol=1e-4 if "angle" in name else 1e-8, err_msg=name
        )


def test_dead_duplicated_deficient_and_tied_heads():
    weights = random_layer(0, n_kv_heads=5, group=1)
    weights.W_V[0] = 0
    weights.W_V[2] = weights.W_V[1] @ torch.randn(5, 5).double()
    weights.W_V[3] = weights.W_V[1][:, :2] @ torch.randn(2, 5).double()
    weights.W_O[4] = torch.linalg.qr(weights.W_O[4].T).Q.T
    layer = measure_layer(weights)
    overlap = layer.measures["value_overlap"]
    assert layer.dead.tolist() == [True, False, False, False, False]
    assert overlap[0].isnan().all() and layer.measures["ov_rank"][0].isnan()
    assert overlap[1, 2] == pytest.approx(1) and overlap[1, 3] == pytest.approx(1)
    assert layer.tied[4] and layer.measures["output_direction_cosine"][4].isnan().all()


def test_rounding_to_16_bits_adds_no_rank():
    weights = random_layer(0, n_kv_heads=2, group=1, d_model=101)
    weights.W_V[1] = weights.W_V[0][:, :2] @ torch.randn(2, 5).double()
    rounded = weights.to(torch.bfloat16).to(torch.float32)
    assert measure_layer(rounded).measures["value_overlap"][0, 1] > 0.999


def test_composition_equals_dense_products():
    model = hg.attach(tiny.build("llama"))
    composition = hg.measure_weights(model, composition=True).geometry.composition
    early, late = (model.weights(i).to(torch.float64) for i in (0, 2))
    writes = early.W_V[0] @ early.W_O[1]
    qk = late.W_Q[5] @ late.W_K[1].T
    a, b = composition.heads.index("L0H1"), composition.heads.index("L2H5")
    for role, reads in {"q": qk, "k": qk.T, "v": late.W_V[1] @ late.W_O[5]}.items():
        expected = (writes @ reads).norm() / writes.norm() / reads.norm()
        assert getattr(composition, role)[a, b] == pytest.approx(float(expected), rel=1e-5)
        assert np.isnan(getattr(composition, role)[b, a])


def test_a_planted_copy_is_the_most_alike_pair_and_raises_the_verdict():
    model = hg.attach(tiny.build("gpt2", hidden_size=64, num_attention_heads=8))
    source, target = model.weights(0), model.weights(2)
    target.W_V[:], target.W_O[3] = source.W_V[1], source.W_O[1]
    with torch.no_grad():
        model.sites[2].write(target)
    geometry = hg.measure_weights(model).geometry
    assert (geometry.alike_pairs[0].a, geometry.alike_pairs[0].b) == ("L0H1", "L2H3")
    assert [s.verdict for s in geometry.summary] == [
        "independent",
        "independent",
        "highly overlapping",
    ]
    assert oracle.flat(geometry.overlap_baseline).tolist() == [1 / 8] * 3


def test_wide_layers_lose_nothing_that_shows_in_float32():
    weights = random_layer(0, n_kv_heads=3, group=2, d_model=1031).to(torch.float32)
    weights.W_O[1] = weights.W_O[0] + 1e-3 * weights.W_O[1]
    weights.W_O[2] *= torch.logspace(0, -4, 5)[:, None]
    narrow, wide = (measure_layer(weights, precision=eps).measures for eps in (None, 1e-12))
    assert not torch.equal(narrow["output_overlap"], wide["output_overlap"])
    for name, values in wide.items():
        np.testing.assert_allclose(narrow[name], values, atol=1e-6, rtol=1e-6, err_msg=name)
