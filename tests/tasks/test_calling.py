"""Tests models that take their input in another way, or only some lengths, or mind padding."""

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers as tf
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import headgauge as hg
from headgauge.batch import MAIN
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.engine import Engine
from headgauge.engine.running.fit import fitted
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.engine.scoring.outputs import Output
from headgauge.engine.scoring.scorer import Scorer
from headgauge.engine.variants.edits import zeroing
from headgauge.engine.variants.variant import Variant
from headgauge.probes.builtin import ProbeMaker

ROWS = tiny.token_rows()
EXAMPLES = [{"input_ids": row[None]} for row in ROWS]


class SequenceFirst(nn.Module):
    def __init__(self, gives_batch_first):
        super().__init__()
        self.gives_batch_first, self.tokens = gives_batch_first, nn.Embedding(tiny.VOCAB, 12)
        self.places = nn.Parameter(torch.zeros(200, 1, 12))
        self.block, self.read = nn.TransformerEncoderLayer(12, 3, 20), nn.Linear(12, tiny.VOCAB)

    def forward(self, ids):
        future = torch.ones(len(ids), len(ids)).triu(1).bool()
        logits = self.read(self.block(self.tokens(ids) + self.places[: len(ids)], future))
        return logits.transpose(0, 1) if self.gives_batch_first else logits


@pytest.mark.parametrize("gives_batch_first", [False, True])
def test_a_causal_model_that_takes_the_sequence_first(gives_batch_first):
    model = tiny.sharpen(SequenceFirst(gives_batch_first))

    def loss():
        logits = torch.cat([model(ids[:, None]).flatten(0, 1)[:-1] for ids in ROWS])
        return functional.cross_entropy(logits, torch.cat([ids[1:] for ids in ROWS])).item()

    measured, intact = hg.ablate(model, ROWS).ablation, loss()
    model.block.self_attn.out_proj.weight.data[:, 4:8] = 0
    assert measured.baseline == pytest.approx(intact, abs=1e-5)
    assert measured.delta[0][1] == pytest.approx(loss() - intact, abs=1e-5)
    assert abs(measured.delta[0][1]) > 1e-3


class Wrapped(nn.Module):
    """Runs `call(inner, input)` as its forward pass."""

    def __init__(self, call):
        super().__init__()
        self.inner, self.call = tiny.sharpen(tiny.HomeMade((2, 2))), call

    def forward(self, x):
        return self.call(self.inner, x)


def taking(allowed):
    def call(inner, ids):
        assert allowed(ids.shape[1])
        return inner(ids)

    return Wrapped(call)


def test_a_model_that_takes_one_dict():
    def call(inner, features):
        logits = inner(features["input_ids"] * features["attention_mask"])
        return features | {"states": logits[..., :3], "logits": logits}

    model = Wrapped(call)
    measured, intact = hg.ablate(model, ROWS).ablation, oracle.loss(model.inner, EXAMPLES, "causal")
    model.inner.blocks[1].attn.wo.weight.data[:, :6] = 0
    damage = oracle.loss(model.inner, EXAMPLES, "causal") - intact
    assert (measured.baseline, measured.delta[1][0]) == pytest.approx((intact, damage), abs=1e-5)


def test_a_limit_that_is_not_stated_is_found_and_the_probes_are_shortened():
    model = hg.attach(taking(lambda n: n <= 21))
    ids = ProbeMaker(model.spec, count=4, seed=0).repeats().ids
    expected = functional.cross_entropy(model.module(ids)[:, 10:-1].mT, ids[:, 11:]).item()
    assert ids.shape[1] == 20
    assert hg.probe(model, "dup").probes["dup"].baseline == pytest.approx(expected, abs=1e-5)
    with pytest.raises(hg.HeadgaugeError, match="at most 21"):
        hg.ablate(model, tiny.token_rows([30]))


def test_data_beyond_a_far_limit_is_refused_with_the_limit():
    with pytest.raises(hg.HeadgaugeError, match=r"200 tokens and runs on at most 150"):
        hg.ablate(taking(lambda n: n <= 150), tiny.token_rows([9, 200, 11]))


def test_probes_of_a_length_that_the_model_rejects_are_skipped():
    model, rows = taking(lambda n: n % 12 == 0), tiny.token_rows([24, 36])
    results = hg.audit(model, rows, draws=1)
    assert "tokens of a built-in probe" in results.skipped["probes"] and results.pattern_examples
    expected = oracle.loss(model, [{"input_ids": row[None]} for row in rows], "causal")
    assert results.ablation.baseline == pytest.approx(expected, abs=1e-5)


def test_a_hybrid_that_ends_in_a_convolution_keeps_its_unscored_positions():
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "conv"]}
    model = tiny.sharpen(tf.Lfm2ForCausalLM(tf.Lfm2Config(**tiny.GROUPED | layers)))
    rows = tiny.token_rows([60, 59, 12, 12, 11])
    examples = [
        {
            "input_ids": ids[None],
            "labels": ids.where(torch.arange(len(ids)) > 8 * (i > 1), -100)[None],
        }
        for i, ids in enumerate(rows)
    ]

    def loss():
        counts = [int((example["labels"] >= 0).sum()) for example in examples]
        return np.average([model(**example).loss.item() for example in examples], weights=counts)

    measured, intact = hg.ablate(model, examples, batch_size=2).ablation, loss()
    model.model.layers[0].self_attn.out_proj.weight.data[:, :8] = 0
    assert measured.baseline == pytest.approx(intact, abs=1e-5)
    assert measured.delta[0][0] == pytest.approx(loss() - intact, abs=1e-5)


def test_a_model_that_changes_beyond_some_length_sees_each_row_as_it_is_alone():
    """The batch that crosses the length is not the one with the most padding."""
    model = hg.attach(Wrapped(lambda inner, ids: inner(ids) * (1 + (ids.shape[1] > 30))))
    rows = tiny.token_rows([31, 30, 25, 5])
    expected = oracle.loss(model.module, [{"input_ids": row[None]} for row in rows], "causal")
    measured = hg.ablate(model, rows, batch_size=2, heads="L0H0").ablation
    assert measured.baseline == pytest.approx(expected, abs=1e-5)
    long = read_data(rows, model.spec, DataOptions())
    short = read_data(rows[1:], model.spec, DataOptions())
    assert fitted(model, short).spec.takes_padding and not fitted(model, long).spec.takes_padding


def test_the_donors_of_a_model_that_minds_padding_are_not_padded():
    model = Wrapped(lambda inner, ids: inner(ids.flip(1)).flip(1))
    rows = tiny.token_rows([9, 9, 9, 9, 9, 9, 5, 14, 7])
    together, apart = (
        hg.ablate(model, rows, mode="resample", heads="L0H0", batch_size=n).ablation for n in (9, 1)
    )
    assert together.delta[0][0] == pytest.approx(apart.delta[0][0], rel=1e-4)
    assert abs(apart.delta[0][0]) > 1e-3


def test_a_callable_gets_its_batch_on_the_device_of_the_output():
    devices, model = set(), hg.attach(tiny.uneven())

    def metric(output, batch):
        held = [*batch.inputs.values(), *batch.masks.values(), batch.targets]
        devices.update(tensor.device.type for tensor in held)
        return torch.zeros(len(batch))

    data = read_data(ROWS, model.spec, DataOptions())
    batch = data.batch(range(3))
    scorer = Scorer(batch, choose_metrics(metric, data), torch.device("cpu"))
    output = Output(torch.zeros(0), torch.zeros(3, 13, tiny.VOCAB, device="meta"))
    scorer.sums(output, output)
    assert devices == {"meta"} and batch.masks[MAIN].is_cpu


class Reads(TorchDispatchMode):
    """Counts the operations whose result the host must wait for."""

    count = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        by_mask = operation is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        waits = {torch.Tag.data_dependent_output} & {*operation.tags} or "nonzero" in str(operation)
        self.count += bool(by_mask or waits)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_the_head_loop_reads_no_value_from_a_padded_batch(metric):
    model = hg.attach(tiny.sharpen(tiny.HomeMade((2, 2))))
    data = read_data(ROWS, model.spec, DataOptions())
    engine = Engine(model, data, choose_metrics(metric, data))
    with model.evaluating():
        run = engine.runner.on(data.batch(range(5)))
        run.sums()  # The baseline comes before the loop, and plans the rows on the host.
        with Reads() as reads:
            sums = [run.sums(Variant(zeroing(model, [head]))) for head in engine.heads]
            in_loop = reads.count
            sums[0].sum().item()
        assert (in_loop, reads.count) == (0, 1)
