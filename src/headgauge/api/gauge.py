"""Defines the public functions that change a model's weights and keep its function."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from torch import nn

from headgauge.api.calls import Request, check_options, public_function
from headgauge.api.job import Job
from headgauge.api.output import private_paths
from headgauge.api.sections import second_moments
from headgauge.api.starting import running
from headgauge.data.read import Data
from headgauge.errors import HeadgaugeError, check_choice, check_positive
from headgauge.files import PathLike
from headgauge.gauge.flip import DEFAULT_KINDS, flip_experiment
from headgauge.gauge.invariance import try_gauges
from headgauge.gauge.kinds import Drawer, choose_layers
from headgauge.gauge.rewrite import TOLERANCE, Rewriter
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import adapters_in
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.offloading import is_offloaded
from headgauge.models.hooking.projection import packed_linears
from headgauge.models.hooking.tying import untie
from headgauge.models.loading.opening import (
    Model,
    changed_in_place,
    check_unedited,
    open_model,
    reattach,
)
from headgauge.models.loading.rewriting import check_rewritable, own_copy, plain_copy
from headgauge.options import GaugeKind, Layers, ModelOptions, Options, RunOptions
from headgauge.report.results import Results
from headgauge.results.gauge import Invariance
from headgauge.results.geometry import GAUGE_KINDS
from headgauge.spelling import option

# With `max_condition=None` the caller accepts the rounding that a badly conditioned gauge causes.
# This limit on the output's relative error still catches a change that is no gauge at all.
_TOLERANCE_OF_RAW_DRAWS = 0.1


@public_function
def flip_gauge(
    model: Model,
    data: Data | None = None,
    *,
    kind: GaugeKind | Iterable[GaugeKind] = DEFAULT_KINDS,
    scale: float | Iterable[float] | None = None,
    draws: int = 5,
    layers: Layers | None = None,
    **options: Unpack[Options],
) -> Results:
    """Shows which measures of the weights can change while the model's function stays the same.

    A *gauge* is a change of weights that keeps the function, such as `W_V R` with `R⁻¹ W_O` for an
    invertible `R`. Random gauges are tried, and `results.gauge` says how far each measure moves.
    One that moves says nothing about what the model does. `model` itself is not changed.
    """
    kind = [kind] if isinstance(kind, str) else list(kind)
    scale = [scale] if isinstance(scale, int | float) else list(scale or ())
    request = Request.of(flip_gauge, locals())
    check_positive(draws=draws)
    with running("gauge", model, request) as job:
        if data is not None:
            job = job.with_data(job.read(data), resumable=False)
        moments = second_moments(job)
        with job.timed("gauge"):
            sweep = flip_experiment(
                job.model, kind, scale, layers, draws=draws, seed=job.seed, moments=moments
            )
        return job.finish(gauge=sweep)


@public_function
def regauge(
    model: Model,
    *,
    kind: GaugeKind | Iterable[GaugeKind] = "value",
    layers: Layers | None = None,
    scale: float | None = None,
    max_condition: float | None = 30,
    canonical: bool = False,
    save: PathLike | None = None,
    inplace: bool = False,
    **options: Unpack[RunOptions],
) -> tuple[nn.Module, Results]:
    """Returns a model with other weights and the same function, and the results.

    A random gauge (see `flip_gauge`) of each `kind` is written into the weights, and
    `results.regauging` says how far the output moved through rounding. `max_condition=None` allows
    badly conditioned gauges, which can cost precision.

    `canonical=True` draws nothing. It gives one and the same weights to all models that differ
    only by a value gauge or by the order of their heads.
    """
    kind = _checked_kinds(kind)
    request = Request.of(regauge, locals())
    if canonical and (kind != ["value"] or scale):
        raise HeadgaugeError(
            f"The canonical form is not random, so it takes no {option('kind')} or "
            f"{option('scale')}."
        )
    with running("gauge", model, request) as job:
        source = job.model
        source.require("gauge")
        check_unedited(source)
        check_rewritable(source)
        users_module = changed_in_place(model, source) if inplace else None
        positions = choose_layers(source, layers)
        with job.timed("regauging"):
            new = _copy_to_rewrite(job, model, inplace=inplace)
            untie(new.module, [new.sites[position].block for position in positions])
            tolerance = TOLERANCE if max_condition or save else _TOLERANCE_OF_RAW_DRAWS
            rewriter = Rewriter(new, tolerance)
            if canonical:
                rewriter.canonicalise(positions)
            else:
                for name in kind:
                    drawer = Drawer(
                        new,
                        name,
                        positions,
                        seed=job.seed,
                        scale=scale,
                        max_condition=max_condition,
                    )
                    rewriter.apply(name, drawer.all())
            job.note(*rewriter.notes)
            regauging = rewriter.result()
            if save:
                regauging = rewriter.saved(Path(save), options, private_paths(request.options))
        results = job.finish(regauging=regauging)
    if users_module is None:
        return new.module, results
    untie(source.module, [source.sites[position].block for position in positions])
    if "generation_config" in vars(source.module):  # Its list of heads follows their order.
        source.module.generation_config = new.module.generation_config
    source.module.load_state_dict(new.module.state_dict())
    return users_module, results


def _copy_to_rewrite(job: Job, argument: Model, *, inplace: bool) -> Attached:
    """Returns a model to write gauges into, so that a failure leaves the caller's unchanged."""
    source = job.model
    has_16_bits = source.dtype.itemsize < 4
    if inplace:
        if has_16_bits:
            raise HeadgaugeError("16-bit weights cannot hold a gauge; convert to float32 first.")
        # Adapters stay unmerged, since the copy's state must load into the caller's module.
        return reattach(source, independent_copy(source.module))
    if has_16_bits:
        job.note("The new weights are float32, as 16 bits would change the function.")
    return own_copy(source, argument, torch.float32 if has_16_bits else source.dtype)


@public_function
def check_invariance(
    model: Model,
    measure: Callable[[Any], Any],
    *,
    kind: GaugeKind | Iterable[GaugeKind] = GAUGE_KINDS,
    of: Literal["layer", "model"] | None = None,
    layers: Layers | None = None,
    fold_norms: bool = False,
    draws: int = 3,
    seed: int = 0,
    tolerance: float = 1e-3,
    **options: Unpack[ModelOptions],
) -> Invariance:
    """Tests whether your own measure of the weights changes when the model's function does not.

    `measure` takes one layer's `LayerWeights` in float64, or the whole `nn.Module`, and returns
    numbers. Unless `of` says which it takes, it is first tried on a layer. For each kind of gauge
    (see `flip_gauge`), the result says how far the numbers and their ranking moved, and
    `result[kind].invariant` gives the verdict.
    """
    check_options(check_invariance, options)
    kinds = _checked_kinds(kind)
    check_choice("of", of or "layer", ("layer", "model"))
    check_positive(draws=draws, tolerance=tolerance)
    attached = open_model(model, options)
    attached.require("gauge")
    attached = _widened_and_merged(attached)
    return try_gauges(
        attached,
        measure,
        kinds,
        choose_layers(attached, layers),
        of=of,
        fold_norms=fold_norms,
        draws=draws,
        seed=seed,
        tolerance=tolerance,
    )


def _widened_and_merged(model: Attached) -> Attached:
    """Returns the model in at least 32 bits and with adapters merged, if it can be copied."""
    if is_offloaded(model.module) or packed_linears(model.module):
        return model
    dtype = torch.promote_types(model.dtype, torch.float32)
    if dtype == model.dtype and not adapters_in(model.module):
        return model
    return plain_copy(model, dtype)


def _checked_kinds(kind: GaugeKind | Iterable[GaugeKind]) -> list[GaugeKind]:
    kinds: list[Any] = [kind] if isinstance(kind, str) else list(kind)
    for name in kinds:
        check_choice("kind", name, GAUGE_KINDS)
    return kinds
