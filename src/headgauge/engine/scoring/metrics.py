"""Defines the built-in metrics. Each gives a value for every scored row of an output."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from headgauge.engine.scoring.outputs import ALL_ROWS, Output
from headgauge.engine.scoring.scorer import Metric, Scorer
from headgauge.results.ablation import MetricInfo
from headgauge.results.pruning import DISTANCES
from headgauge.tasks import Targets


def _joint_logit(output: Output, tokens: Tensor) -> Tensor:
    """Returns the logit that one token would need to be as likely as all of a row's `tokens`."""
    return output.pick(tokens).logsumexp(1)


def _loss(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return output.log_partition() - _joint_logit(output, scorer.answers)


def _logit_difference(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return _joint_logit(output, scorer.answers) - _joint_logit(output, scorer.distractors)


def _probability_difference(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    log_partition = output.log_partition()
    right = _joint_logit(output, scorer.answers) - log_partition
    wrong = _joint_logit(output, scorer.distractors) - log_partition
    return right.exp() - wrong.exp()


def _accuracy(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    best = [output.dense(rows).max(1) for rows in scorer.slices()]
    predicted = torch.cat([part.indices for part in best]).to(scorer.answers.device)
    is_right = (predicted[..., None] == scorer.answers).any(-1)
    is_finite = torch.cat([part.values for part in best]).isfinite()
    return is_right.float().where(is_finite.to(is_right), torch.nan)


def _kl(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    def divergence(after: Tensor, before: Tensor) -> Tensor:
        log_p = before.log_softmax(1)
        return (log_p.exp() * (log_p - after.log_softmax(1))).where(before > -torch.inf, 0).sum(1)

    return torch.cat([divergence(*pair) for pair in scorer.side_by_side(output, intact)])


def _cosine(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    pairs = scorer.side_by_side(output, intact)
    return torch.cat([1 - functional.cosine_similarity(a, b, eps=1e-30) for a, b in pairs])


def _squared_error(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return (output.dense(ALL_ROWS) - scorer.targets).square().mean(1)


def _squared_change(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return torch.cat([(a - b).square().mean(1) for a, b in scorer.side_by_side(output, intact)])


def _output_change(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    def change(after: Tensor, before: Tensor) -> Tensor:
        allowed = before > torch.finfo(output.rows.dtype).min  # The model has ruled out the rest.
        size = before.where(allowed, 0).square().sum(1).clamp_min(1e-30)
        return (after - before).where(allowed, 0).square().sum(1) / size

    return torch.cat([change(*pair) for pair in scorer.side_by_side(output, intact)])


def _span_loss(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return -output.dense(ALL_ROWS).log_softmax(1).gather(1, scorer.targets[:, None]).mean((1, 2))


def _span_accuracy(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return _accuracy(output, intact, scorer).prod(1)


def _span_kl(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    return _kl(output, intact, scorer).mean(1)


def _binary_loss(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    logits = output.dense(ALL_ROWS)
    labels = scorer.targets.to(logits)
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)


def _binary_accuracy(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    logits = output.dense(ALL_ROWS)
    is_right = (logits > 0) == (scorer.targets > 0.5)
    return is_right.float().where(logits.isfinite(), torch.nan).mean(1)


def _binary_kl(output: Output, intact: Output, scorer: Scorer) -> Tensor:
    def divergence(after: Tensor, before: Tensor) -> Tensor:
        gap = functional.logsigmoid(-before) - functional.logsigmoid(-after)
        return (gap + before.sigmoid() * (before - after)).mean(1)

    return torch.cat([divergence(*pair) for pair in scorer.side_by_side(output, intact)])


def _metric(name: str, unit: str, values: Any, *, higher_is_better: bool = False) -> Metric:
    info = MetricInfo(name=name, unit=unit, higher_is_better=higher_is_better)
    return Metric(info, values, is_distance=name in DISTANCES)


METRICS = {
    metric.info.name: metric
    for metric in (
        _metric("loss", "nats", _loss),
        _metric("kl", "nats", _kl),
        _metric("accuracy", "fraction", _accuracy, higher_is_better=True),
        _metric("logit_diff", "logits", _logit_difference, higher_is_better=True),
        _metric("prob_diff", "probability", _probability_difference, higher_is_better=True),
        _metric("cosine", "cosine distance", _cosine),
        _metric("squared_error", "squared units", _squared_error),
        _metric("output_change", "relative squared error", _output_change),
    )
}
# Without labels, the squared error is taken from the intact model's output.
SQUARED_CHANGE = Metric(METRICS["squared_error"].info, _squared_change, is_distance=True)
# The forms of some metrics where the logits of a row are not one distribution over classes.
FORMS = {
    Targets.SPAN: {"loss": _span_loss, "accuracy": _span_accuracy, "kl": _span_kl},
    Targets.YES_OR_NO: {"loss": _binary_loss, "accuracy": _binary_accuracy, "kl": _binary_kl},
}
