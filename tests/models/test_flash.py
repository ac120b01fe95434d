"""Tests attention kernels that take only 16 bits, against the same model without one."""

import copy

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers

import headgauge as hg

ROWS = tiny.token_rows((9, 7))
PLENTY = tiny.token_rows((12,) * 8)


@pytest.fixture
def with_and_without_flash(monkeypatch):
    """Yields a model whose kernel takes only 16 bits and flash attention's masks, and its twin."""
    kernels = transformers.AttentionInterface._global_mapping
    masks = transformers.AttentionMaskInterface._global_mapping

    def narrow(module, query, key, value, real, **kwargs):
        if query.element_size() != 2:
            raise RuntimeError("only fp16 and bf16 are supported")
        past = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        mask = None if real is None else past & real.bool()[:, None, None]
        return kernels["sdpa"](module, query, key, value, mask, **kwargs)

    monkeypatch.setitem(kernels, "narrow", narrow)
    monkeypatch.setitem(masks, "narrow", masks["flash_attention_2"])
    stock = tiny.build("llama", num_hidden_layers=2).bfloat16()
    model = copy.deepcopy(stock)
    model.set_attn_implementation("narrow")
    yield hg.attach(model), hg.attach(stock)
    assert model.config._attn_implementation == "narrow"


def test_a_kernel_that_takes_only_16_bits_is_audited(with_and_without_flash):
    both = with_and_without_flash
    assert both[0].layers == both[1].layers
    torch.testing.assert_close(*(hg.record(m, ROWS, heads="L1H3")["L1H3"].pattern for m in both))
    measured, expected = (hg.audit(m, ROWS, skip_probe=True, draws=1) for m in both)
    np.testing.assert_array_equal(measured.ablation.delta, expected.ablation.delta)
    assert np.abs(oracle.flat(measured.ablation.delta)).max() > 1e-2
    assert measured.ablation.noise_floor == pytest.approx(expected.ablation.noise_floor, abs=1e-4)
    assert measured.skipped == expected.skipped and measured.gauge.sweep[0].output_error < 1e-4


def test_a_kernel_that_takes_only_16_bits_gives_way_in_a_wider_copy(with_and_without_flash):
    model, stock = with_and_without_flash
    expected = oracle.output(copy.deepcopy(stock.module).float())
    gauged, _ = hg.regauge(model, kind=["value", "query-key"])
    for wide in (gauged, hg.attach(model, dtype="float32")):
        assert oracle.distance(oracle.output(wide), expected) < 1e-4
    assert hg.compare(model, stock).comparison.equivalent
    cuts = [hg.prune(m, PLENTY, heads="L0H0,L0H4")[0] for m in (model, stock)]
    assert cuts[0].config._attn_implementation == "narrow"
    torch.testing.assert_close(*map(oracle.output, cuts))
