"""The gauge as an instrument: rewriting weights, testing measures, comparing checkpoints."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import torch
from torch import nn

from headgauge.api.calls import Call, documented
from headgauge.api.job import Job, running
from headgauge.data.dataset import DataOptions, Dataset
from headgauge.data.read import Data
from headgauge.engine.running.fit import why_not
from headgauge.errors import HeadgaugeError, Unsupported, check_choice, check_positive
from headgauge.files import PathLike
from headgauge.gauge.compare import by_behaviour, compare_models
from headgauge.gauge.invariance import try_gauges
from headgauge.gauge.kinds import Drawer, choose_layers
from headgauge.gauge.rewrite import TOLERANCE, Rewriter
from headgauge.heads import all_heads
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import adapters_in
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.hooking.offloading import is_offloaded
from headgauge.models.hooking.patching import matmul_precision
from headgauge.models.hooking.projection import packed_linears
from headgauge.models.loading.opening import (
    Model,
    changed_in_place,
    check_unedited,
    open_model,
    reattach,
)
from headgauge.models.loading.rewriting import check_rewritable, own_copy, plain_copy
from headgauge.models.loading.saving import check_save_folder
from headgauge.options import (
    CompareOptions,
    GaugeKind,
    Layers,
    ModelOptions,
    RunOptions,
    select_options,
)
from headgauge.probes import builtin
from headgauge.probes.behaviour import likeness, watched_inputs
from headgauge.probes.plan import plan_probes
from headgauge.report.results import Results
from headgauge.results.gauge import Invariance
from headgauge.results.geometry import GAUGE_KINDS
from headgauge.spelling import option


@documented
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
    """A model with other weights and the same function, and `results.regauging`.

    `max_condition=None` keeps the raw draws, which can cost precision. `canonical` takes the one
    form that all value gauges and head orders share, instead of a random one.
    """
    kind = _kinds(kind)
    call = Call.of(regauge, locals())
    if canonical and (kind != ["value"] or scale):
        raise HeadgaugeError(
            f"The canonical form is not drawn, so it takes no {option('kind')} or "
            f"{option('scale')}."
        )
    if save:
        check_save_folder(Path(save), [model, options.get("ckpt")], options.get("out"))
    with running("gauge", model, call) as job:
        source = job.model
        source.require("gauge")
        check_unedited(source)
        check_rewritable(source)
        given = changed_in_place(model, source) if inplace else None
        chosen = choose_layers(source, layers)
        narrow = source.dtype.itemsize < 4
        if narrow and inplace:
            raise HeadgaugeError("16-bit weights cannot hold a gauge; convert to float32 first.")
        if narrow:
            job.note("The new weights are float32, as 16 bits would change the function.")
        with job.timed("regauging"):
            if inplace:  # Its state must fit the caller's model, adapters and all.
                new = reattach(source, independent_copy(source.module))
            else:
                new = own_copy(source, model, torch.float32 if narrow else source.dtype)
            rewriter = Rewriter(new, TOLERANCE if max_condition or save else 0.1)
            if canonical:
                rewriter.canonicalise(chosen)
            for name in [] if canonical else kind:
                limits = {"scale": scale, "max_condition": max_condition}
                rewriter.apply(name, Drawer(new, name, chosen, seed=job.seed, **limits).all())
            job.note(*rewriter.notes)
            regauging = rewriter.saved(Path(save), options) if save else rewriter.result()
        results = job.finish(regauging=regauging)
    if given is not None:
        source.module.load_state_dict(new.module.state_dict())
    return new.module if given is None else given, results


@documented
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
    """How far each kind of gauge moves the values of `measure`, and its ranking of heads.

    `measure` takes a `LayerWeights` in float64, or the `nn.Module`, and returns numbers. Unless
    `of` says which, it is first offered a layer.
    """
    Call.of(check_invariance, locals())
    kinds = _kinds(kind)
    check_choice("of", of or "layer", ("layer", "model"))
    check_positive(draws=draws, tolerance=tolerance)
    attached = open_model(model, options)
    attached.require("gauge")
    module, wide = attached.module, torch.promote_types(attached.dtype, torch.float32)
    in_memory = not is_offloaded(module) and not packed_linears(module)
    if in_memory and (wide != attached.dtype or adapters_in(module)):
        attached = plain_copy(attached, wide)
    with matmul_precision(tf32=False):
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


@documented
def compare(
    a: Model,
    b: Model,
    data: Data | None = None,
    *,
    ckpt_a: PathLike | None = None,
    ckpt_b: PathLike | None = None,
    revision_a: str | None = None,
    revision_b: str | None = None,
    **options: Unpack[CompareOptions],
) -> Results:
    """Match the heads of `a` and `b`, and say whether the two are one model up to gauge.

    Heads are matched by their weights, or with `data` by how they attend to it.
    """
    call = Call.of(compare, locals())
    for name in select_options(options, DataOptions).keys() - {"seed"} if data is None else ():
        raise HeadgaugeError(f"{option(name)} does not apply to compare without {option('data')}.")

    def open_a(model: Model, wanted: ModelOptions) -> Attached:
        return open_model(model, wanted | {"ckpt": ckpt_a, "revision": revision_a})

    with running("compare", a, call, open_a) as job:
        with job.timed("load"):
            own = {"ckpt": ckpt_b, "revision": revision_b}
            other = open_model(b, select_options(options, ModelOptions) | own)
        job = job.on(None if data is None else job.read(data), resumable=False)
        alike = _likeness(job, other, job.data) if job.data else None
        with job.timed("comparison"):
            comparison = compare_models(job.model, other)
            if alike is not None:
                comparison = by_behaviour(job.model, other, comparison, alike)
        return job.finish(comparison=comparison)


def _likeness(job: Job, other: Attached, data: Dataset) -> np.ndarray:
    model, size = job.model, len(all_heads(job.model.layers))
    tokenizers = [m.spec.tokenizer for m in (model, other) if m.spec.tokenizer is not None]
    if any(one.get_vocab() != tokenizers[0].get_vocab() for one in tokenizers[1:]):
        raise HeadgaugeError("The two tokenizers differ, so the models cannot see the same data.")
    repeats = None
    if all("dup" in builtin.available(m.spec) for m in (model, other)):
        with suppress(Unsupported):
            repeats = plan_probes(model, "dup", job.data_options, None, None).repeats
    inputs = watched_inputs(data, repeats)
    if reason := next(filter(None, (why_not(other, one) for one in inputs)), None):
        raise HeadgaugeError(f"{other.name} cannot run on {data.source} ({reason}).")
    with job.timed("behaviour"):
        return likeness([model, other], inputs)[:size, size:]


def _kinds(kind: GaugeKind | Iterable[GaugeKind]) -> list[GaugeKind]:
    kinds: list[Any] = [kind] if isinstance(kind, str) else list(kind)
    for name in kinds:
        check_choice("kind", name, GAUGE_KINDS)
    return kinds
