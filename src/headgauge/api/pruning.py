"""Holds the public function that makes a smaller model."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from torch import nn

from headgauge.api.calibrating import read_calibration, with_doubts, with_more_text
from headgauge.api.calls import Request, public_function
from headgauge.api.output import private_paths
from headgauge.api.starting import running
from headgauge.data.read import Data
from headgauge.engine.scoring.choice import MetricFunction
from headgauge.engine.variants.edits import head_units
from headgauge.errors import HeadgaugeError
from headgauge.files import PathLike
from headgauge.models.attached.alignment import alignment_heads
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.loading.opening import Model, changed_in_place, check_unedited
from headgauge.models.loading.shipping import Destination, exported
from headgauge.options import HeadNames, Method, ModelOptions, Options, select_options
from headgauge.progress import say
from headgauge.pruning.constraints import find_constraints
from headgauge.pruning.distilling.lessons import positions_in_a_step
from headgauge.pruning.draft import Draft
from headgauge.pruning.figures.judging import Judging
from headgauge.pruning.figures.speedometer import Speedometer
from headgauge.pruning.figures.stopwatch import parse_shape
from headgauge.pruning.goal import Goal
from headgauge.pruning.plan import Plan, make_plan
from headgauge.pruning.shipping.result import make_pruned
from headgauge.pruning.shipping.surgery import carry_out, check_prunable
from headgauge.report.results import Results
from headgauge.spelling import option


@public_function
def prune(
    model: Model,
    data: Data | None = None,
    *,
    fraction: float | None = None,
    max_increase: float | None = None,
    heads: HeadNames | None = None,
    mlp_fraction: float | None = None,
    speedup: float | None = None,
    max_drop: float | None = None,
    distill: int | None = None,
    latency_shape: str | tuple[int, int] | None = None,
    method: Method = "least-squares",
    metric: str | MetricFunction | None = None,
    higher_is_better: bool = False,
    refit: bool = True,
    keep_shape: bool = False,
    stock: bool = False,
    onnx: bool = False,
    int8: bool = False,
    eval_data: Data | None = None,
    save: PathLike | None = None,
    inplace: bool = False,
    **options: Unpack[Options],
) -> tuple[nn.Module, Results]:
    """Returns a model with fewer heads, MLP neurons or blocks, and `results.pruning`.

    Give one of a `fraction` of the heads, a `max_increase` of the held-out loss, the `heads` to
    remove, a `speedup` to reach, and a `max_drop` of the task's main figure. An `mlp_fraction` of
    the neurons may stand beside the first three, or alone. Without `eval_data`, a fifth of `data`
    is kept back for the final figures.
    """
    heads = heads if heads is None or isinstance(heads, str) else list(heads)
    request = Request.of(prune, locals())
    goal = Goal(
        fraction=fraction,
        max_increase=max_increase,
        heads=heads,
        mlp_fraction=mlp_fraction,
        speedup=speedup,
        max_drop=max_drop,
        distill=distill,
        latency_shape=parse_shape(latency_shape),
        method=method,
        refit=refit,
        keep_shape=keep_shape,
        stock=stock,
    )
    if int8 and not onnx:
        raise HeadgaugeError(f"{option('int8', True)} needs {option('onnx', True)}.")
    destination = None
    if save:
        destination = Destination(
            folder=Path(save),
            onnx=onnx,
            int8=int8,
            options=select_options(options, ModelOptions),
            private=private_paths(request.options),
        )
    elif onnx:
        raise HeadgaugeError(f"{option('onnx', True)} needs a folder to {option('save')} into.")
    with running("prune", model, request) as job, ExitStack() as scratch:
        source = job.model
        users_module = changed_in_place(model, source) if inplace else None
        check_unedited(source)
        check_prunable(source)
        listed = goal.listed(source)
        calibration = None
        if goal.needs_data or data is not None or eval_data is not None:
            all_data, calibration = read_calibration(
                job, data, eval_data, metric, goal, higher_is_better=higher_is_better
            )
            job = job.with_data(all_data, resumable=True)
        fitted_on = calibration.data if calibration else None
        constraints = find_constraints(source, fitted_on, goal, is_saved=bool(destination))
        intact_files = scratch.enter_context(exported(source, int8=int8)) if onnx else None
        job.note(*constraints.notes)
        if constraints.forecast:
            say(constraints.forecast)
        judging = None
        if calibration and constraints.stopwatch:
            speedometer = Speedometer(source, constraints.stopwatch, intact_files)
            with job.timed("pruning"):
                engine = job.engine(calibration.data, [calibration.calibration_metric], "zero")
                calibration = with_doubts(calibration, engine)
                if distill:
                    n_tokens = distill * positions_in_a_step(engine) // 2
                    calibration = with_more_text(job, calibration, n_tokens)
                plan = make_plan(engine, goal, constraints, calibration, speedometer, job.seed)
                del engine  # Its kernels may hold a second copy of the weights.
            judging = Judging(calibration, speedometer)
        else:  # The listed heads go without a repair, so there is nothing to plan.
            plan = Plan(Draft(source, head_units(source, listed)))
        if fraction and "z" in constraints.offers:
            job.note(*_fewer_heads_than_wanted(plan.draft, constraints.offers["z"].n_wanted))
        with job.timed("evaluation"):  # This cuts, saves, reads back and measures.
            new, pruning = make_pruned(plan, goal, constraints, judging, destination, job.notes)
        results = job.finish(pruning=pruning)
    if users_module is not None:
        carry_out(plan.draft, source, constraints.kinds_cut, stock=stock)
        return users_module, results
    shares_no_tensor = destination or isinstance(model, str | os.PathLike)
    return new.module if shares_no_tensor else independent_copy(new.module), results


def _fewer_heads_than_wanted(draft: Draft, n_wanted: int) -> Iterator[str]:
    n_removed = len(draft.removed_heads)
    if n_removed < n_wanted:
        is_timed = any(alignment_heads(draft.model, site) for site in draft.model.sites)
        why = (
            "The heads that time words stay, which allows" if is_timed else "Key-value groups allow"
        )
        yield f"{why} {n_removed} heads to go, not {n_wanted}."
