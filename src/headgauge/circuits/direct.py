"""Measures each source's direct share of the logit difference, with nothing in between."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from headgauge.circuits.bench import Bench, Benches
from headgauge.engine.scoring.outputs import HiddenOutput, Output
from headgauge.engine.variants.edits import Edit
from headgauge.engine.variants.variant import Variant
from headgauge.errors import Unsupported
from headgauge.models.attached.scaling import Scaling
from headgauge.models.attached.steps import Residual
from headgauge.models.attached.unembedding import Unembedding, find_unembedding
from headgauge.models.hooking.tracing import record_calls
from headgauge.tolerances import pass_tolerance, relative_error

BIASES, SPREAD, CAP = "biases", "spread over several answers", "logit cap"


def direct_shares(benches: Benches) -> dict[str, float]:
    """Returns the share of each source, of `BIASES` and of any `CAP`. They sum to the baseline.

    The log-sum-exp of a set of answers is the mean of their logits, weighted by their
    probabilities, plus the entropy of those weights. No source writes that entropy, so it is the
    share of `SPREAD`.
    """
    model = benches.engine.model
    if benches.metric.info.name != "logit_diff":
        raise Unsupported(
            "Direct shares are those of a logit difference, which needs a distractor."
        )
    with model.evaluating():
        unembedding = find_unembedding(model)
    if unembedding is None:
        raise Unsupported("Direct shares need logits that come from one linear layer.")
    summed_shares = partial(_summed_shares, unembedding)
    *means, spread, rest = benches.mean("Direct shares", summed_shares).tolist()
    shares = dict(zip([*benches.graph.sources, BIASES], means, strict=True))
    if spread:
        shares[SPREAD] = spread
    if unembedding.cap is not None:
        shares[CAP] = rest
    return shares


def _summed_shares(unembedding: Unembedding, bench: Bench) -> Tensor:
    """Returns one batch's sums for each source, the biases, the spread, and what is left."""
    scorer, intact = bench.run.scorer, bench.run.intact
    weight, bias = unembedding.weight, unembedding.bias
    answers = intact.pick(scorer.answers).cpu().double().softmax(1)
    distractors = intact.pick(scorer.distractors).cpu().double().softmax(1)
    signed_weights = torch.cat([answers, -distractors], dim=1)
    tokens = torch.cat([scorer.answers, scorer.distractors], dim=1).clamp_min(0).to(weight.device)
    direction = (signed_weights[..., None] * weight[tokens].cpu().double()).sum(1)
    sums = (_after_final_norm(bench, unembedding).cpu().double() * direction).sum((1, 2))
    if bias is not None:
        sums[-1] += (signed_weights * bias[tokens].cpu().double()).sum()
    sums *= unembedding.scale
    spread = torch.special.entr(answers).sum() - torch.special.entr(distractors).sum()
    rest = bench.sums(intact).sum().cpu() - sums.sum() - spread
    return torch.cat([sums, spread[None], rest[None]])


def _after_final_norm(bench: Bench, unembedding: Unembedding) -> Float[Tensor, "part row d_model"]:
    """Splits what the unembedding reads into a part for each source, and one for the biases."""
    run, recorded = bench.run, bench.on_prompts
    final_stream = recorded.read[None]

    def read_by_unembedding(final: Residual) -> Tensor:
        """Returns that input at the scored positions, if the stream ends as `final`."""
        variant = Variant([Edit(bench.graph.blocks[-1].output, source=final[:, :, None])])
        outputs: list[Output] = []
        calls = record_calls([unembedding.module], lambda: outputs.append(run.output(variant)))
        if isinstance(outputs[0], HiddenOutput):
            return outputs[0].rows
        return run.scorer.select(calls[unembedding.module].first)

    stream = run.scorer.select(final_stream)
    normed = read_by_unembedding(final_stream)
    if stream.shape != normed.shape:
        raise Unsupported("Direct shares need an unembedding as wide as the residual stream.")
    norm = Scaling.of(read_by_unembedding, final_stream)
    biases = recorded.biases + torch.zeros_like(recorded.values[0])
    parts = torch.stack([run.scorer.select(part) for part in (*recorded.values, biases)])
    shares = norm.shares(parts.to(normed), stream.to(normed), normed)
    shares[-1] += norm.bias
    if not relative_error(shares.sum(0), normed) <= pass_tolerance(run.model.dtype):
        raise Unsupported("Direct shares need nothing but a norm before the unembedding.")
    return shares
