"""Each source's direct share of the logit difference: what it adds with nothing in between."""

import torch
from torch import Tensor

from headgauge.circuits.bench import Bench, Benches
from headgauge.engine.scoring.outputs import HiddenOutput, Output
from headgauge.errors import Unsupported
from headgauge.models.attached.scaling import Scaling
from headgauge.models.attached.unembedding import Unembedding, find_unembedding
from headgauge.models.hooking.tracing import record_calls
from headgauge.tolerances import pass_tolerance, relative_error

BIASES, CAP = "biases", "logit cap"


def direct_shares(benches: Benches) -> dict[str, float]:
    """By source, with `BIASES` and, where logits are capped, `CAP`. They sum to the baseline."""
    model = benches.engine.model
    if benches.metric.info.name != "logit_diff":
        raise Unsupported(
            "Direct shares are those of a logit difference, which needs a distractor."
        )
    with model.evaluating():
        unembedding = find_unembedding(model)
    if unembedding is None:
        raise Unsupported("Direct shares need logits that come from one linear layer.")
    means = benches.mean("Direct shares", lambda bench: _shares(bench, unembedding)).tolist()
    names = [*benches.graph.sources, BIASES, *[CAP] * (unembedding.cap is not None)]
    return dict(zip(names, means, strict=False))


def _shares(bench: Bench, unembedding: Unembedding) -> Tensor:
    own, scorer, last = bench.own, bench.scorer, bench.graph.blocks[-1].tap(at_input=False)
    assert own.values is not None

    def hidden(final: Tensor) -> Tensor:
        """What the unembedding reads at the scored positions, if the stream ends as `final`."""
        outputs: list[Output] = []
        with last.showing(lambda _: final[:, :, None], len(final)):
            calls = record_calls([unembedding.module], lambda: outputs.append(bench.run(None)))
        is_hidden = isinstance(outputs[0], HiddenOutput)
        return outputs[0].rows if is_hidden else scorer.select(calls[unembedding.module].first)

    whole, result = scorer.select(own.final), hidden(own.final)
    if whole.shape != result.shape:
        raise Unsupported("Direct shares need an unembedding as wide as the residual stream.")
    scaling, constant = (
        Scaling.of(hidden, own.final),
        own.constant + torch.zeros_like(own.values[0]),
    )
    parts = torch.stack([scorer.select(part) for part in (*own.values, constant)])
    shares = scaling.shares(parts.to(result), whole.to(result), result)
    shares[-1] += scaling.bias
    if not relative_error(shares.sum(0), result) <= pass_tolerance(bench.model.dtype):
        raise Unsupported("Direct shares need nothing but a norm before the unembedding.")
    weight, bias = unembedding.weight, unembedding.bias
    answers, rivals = (ids.to(weight.device) for ids in (scorer.targets, scorer.distractors))
    direction = (weight[answers] - weight[rivals]).cpu().double()
    sums = (shares.cpu().double() * direction).sum((1, 2))
    if bias is not None:
        sums[-1] += (bias[answers] - bias[rivals]).sum().item()
    sums *= unembedding.scale
    return torch.cat([sums, bench.sums(bench.intact).sum().cpu()[None] - sums.sum()])
