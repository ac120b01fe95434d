"""Turns the probes that a user names into checked data, and ablates every head on that."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headgauge.ablation.assisted import Effort, ablations
from headgauge.ablation.budget import least_budget
from headgauge.ablation.slopes import is_differentiable
from headgauge.batch import MAIN
from headgauge.data.dataset import Dataset
from headgauge.data.options import DataOptions
from headgauge.data.read import Data, read_data
from headgauge.engine.engine import Engine
from headgauge.engine.running.fit import fitted, why_not
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.errors import HeadgaugeError, Unsupported, check_positive, short_list
from headgauge.heads import all_heads
from headgauge.models.attached.model import Attached
from headgauge.probes import builtin
from headgauge.probes.table import SweptProbe
from headgauge.spelling import option

# Examples of each built-in probe that the gradient estimates, and that a head gets exactly.
_N_ESTIMATED = 8
_N_EXACT = 1.5


@dataclass(frozen=True)
class ProbeSet:
    """Holds probes that share their data, each of which scores one of its masks."""

    data: Dataset
    masks: dict[str, str]  # By the probe's name, like the descriptions.
    descriptions: dict[str, str]
    exact: float | None = None  # Where the gradient is to help unasked: the `Effort` for that.


@dataclass(frozen=True)
class ProbePlan:
    """Holds all probes of a run, with the notes that reading their data gave."""

    sets: Sequence[ProbeSet] = ()
    repeats: builtin.Repeats | None = None  # The rows of `dup`, if that is the built-in probe.
    notes: Sequence[str] = ()


def plan_probes(
    model: Attached,
    probes: Data | None,
    options: DataOptions,
    batches: int | None,
    main: Dataset | None,
    *,
    may_estimate: bool = False,
) -> ProbePlan:
    """Reads and checks all probe data before any long work. None asks for the model's defaults.

    With `may_estimate`, the built-in probes get more examples and fewer exact passes, if the model
    has a gradient and enough heads.
    """
    check_positive(probe_batches=batches)
    # The columns that the user named are those of the main data.
    options = replace(options, batches=batches, columns=None, text_column=None, label_column=None)
    script = model.own_data
    defaults = list(script.markers()) if script else builtin.available(model.spec)
    if probes is None and not defaults:
        raise Unsupported(
            "The built-in probes need a causal or masked language model; name data of your own "
            f"with {option('probes')}."
        )
    chosen_defaults = []
    users_probes = []
    for name, source in _with_names(defaults if probes is None else probes):
        if isinstance(source, str) and source in defaults:
            chosen_defaults.append(source)
        else:
            users_probes.append((name, source))

    plan = _plan_defaults(model, list(dict.fromkeys(chosen_defaults)), options, may_estimate)
    sets = list(plan.sets)
    notes = []
    for name, source in users_probes:
        _check_exists(source, defaults)
        data = fitted(model, read_data(source, model.spec, options))
        masks = {name if mask == MAIN else mask: mask for mask in data.n_scored}
        sets.append(ProbeSet(data, masks, dict.fromkeys(masks, data.info.description)))
        notes += [f"Probe {name}: {note}" for note in data.notes]
    _check_names_differ(sets, main)
    return ProbePlan(sets, plan.repeats, notes)


def _with_names(probes: Any) -> list[tuple[str, Any]]:
    """Returns each probe's name and its source, from any form that the option takes."""
    if isinstance(probes, str | os.PathLike):
        probes = [probes]
    if isinstance(probes, Mapping):
        is_one_batch = "input_ids" in probes or "pixel_values" in probes
        if not is_one_batch:
            return [(str(name), source) for name, source in probes.items()]
    if isinstance(probes, list | tuple) and all(isinstance(p, str | os.PathLike) for p in probes):
        return [(Path(source).stem, source) for source in dict.fromkeys(probes)]
    return [("probe", probes)]


def _plan_defaults(
    model: Attached, names: Sequence[str], options: DataOptions, may_estimate: bool
) -> ProbePlan:
    """Plans the probes that a model's script brings, or else the built-in ones."""
    if not names:
        return ProbePlan()
    masks = {name: name for name in names}
    script = model.own_data
    if script:
        markers = script.markers()
        descriptions = {name: f"positions where the input is {markers[name]}" for name in names}
        data = script.probe_data(model.spec, options.batches)
        return ProbePlan([ProbeSet(data, masks, descriptions)])
    maker = builtin.ProbeMaker(model.spec, count=options.limit, seed=options.seed)
    data = maker.dataset(names)
    repeats = maker.repeats() if "dup" in names else None
    _check_lengths_run(model, data, repeats)
    descriptions = {name: builtin.DESCRIPTIONS[name] for name in names}
    if may_estimate and _gradient_suffices(model, data):
        larger = builtin.ProbeMaker(model.spec, count=_N_ESTIMATED, seed=options.seed)
        return ProbePlan([ProbeSet(larger.dataset(names), masks, descriptions, _N_EXACT)], repeats)
    return ProbePlan([ProbeSet(data, masks, descriptions)], repeats)


def _gradient_suffices(model: Attached, data: Dataset) -> bool:
    has_enough_heads = least_budget(len(all_heads(model.layers))) <= _N_EXACT
    return has_enough_heads and is_differentiable(model, data, choose_metrics(None, data)[0])


def _check_lengths_run(model: Attached, data: Dataset, repeats: builtin.Repeats | None) -> None:
    """Tries each length that the built-in probes chose, since a model may take only some."""
    example_of_length = {length: example for example, length in enumerate(data.lengths)}
    trials = [data.batch([example]).inputs for example in example_of_length.values()]
    if repeats:
        trials.append({"input_ids": repeats.ids[:1]})
    for inputs in trials:
        reason = why_not(model, inputs)
        if reason:
            raise Unsupported(
                f"The model cannot run on the {inputs['input_ids'].shape[1]} tokens of a built-in "
                f"probe ({reason}); name data of your own with {option('probes')}."
            )


def _check_exists(source: Any, defaults: Sequence[str]) -> None:
    if isinstance(source, str) and not source.startswith("hf:") and not Path(source).exists():
        raise HeadgaugeError(
            f"{source} is neither a file nor a probe of this model "
            f"({short_list(defaults) or 'none'})."
        )


def _check_names_differ(sets: Sequence[ProbeSet], main: Dataset | None) -> None:
    names = [name for probe_set in sets for name in probe_set.masks]
    if main:
        names += [mask for mask in main.n_scored if mask != MAIN]
    for name in names:
        if names.count(name) > 1:
            raise HeadgaugeError(f"Two probes are named {name!r}; rename one.")


def sweep_probes(
    plan: ProbePlan, engine_for: Callable[[Dataset], Engine], effort: Effort
) -> dict[str, SweptProbe]:
    """Ablates every head once on each set of probes, and returns each probe by its name."""
    swept = {}
    for probe_set in plan.sets:
        engine = engine_for(probe_set.data)
        by_mask = ablations(
            engine, engine.heads, replace(effort, exact=effort.exact or probe_set.exact), "Probes"
        )
        for name, mask in probe_set.masks.items():
            ids = engine.data.ids_scored_by(mask)
            exact_ids = ids[: builtin.DEFAULT_EXAMPLES] if probe_set.exact else ids
            description = probe_set.descriptions[name]
            swept[name] = SweptProbe(engine, by_mask[mask], mask, description, exact_ids)
    return swept
