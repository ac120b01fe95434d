"""From the probes that a user names to their data and their sweeps."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headgauge.ablation.assisted import Effort, ablations
from headgauge.batch import MAIN
from headgauge.data.dataset import DataOptions, Dataset
from headgauge.data.read import Data, read_data
from headgauge.engine.engine import Engine
from headgauge.engine.running.fit import fitted, why_not
from headgauge.errors import HeadgaugeError, Unsupported, check_positive, short_list
from headgauge.models.attached.model import Attached
from headgauge.probes import builtin
from headgauge.probes.table import Swept
from headgauge.spelling import option


@dataclass(frozen=True)
class ProbeSet:
    """Probes that share their batches. `masks` gives each one's mask and description."""

    data: Dataset
    masks: dict[str, tuple[str, str]]


@dataclass(frozen=True)
class Plan:
    sets: Sequence[ProbeSet] = ()
    repeats: builtin.Repeats | None = None  # Where `dup` is the built-in one.
    notes: Sequence[str] = ()


def plan_probes(
    model: Attached,
    probes: Data | None,
    options: DataOptions,
    batches: int | None,
    main: Dataset | None,
) -> Plan:
    """Read and check all probe data, before any long work. None asks for the model's defaults."""
    check_positive(probe_batches=batches)
    spec, script = model.spec, model.own_data
    options = replace(options, batches=batches, columns=None, text_column=None, label_column=None)
    sets, repeats, notes = [], None, []
    known = list(script.markers()) if script else builtin.available(spec)
    if probes is None and not known:
        raise Unsupported(
            "The built-in probes need a causal or masked language model; name data of your own "
            f"with {option('probes')}."
        )
    given = _named(known if probes is None else probes)
    names = [value for _, value in given if isinstance(value, str) and value in known]
    if names and script:
        tokens = script.markers()
        masks = {name: (name, f"positions where the input is {tokens[name]}") for name in names}
        sets.append(ProbeSet(script.probe_data(spec, batches), masks))
    elif names:
        maker = builtin.Maker(spec, count=options.limit, seed=options.seed)
        masks = {name: (name, builtin.DESCRIPTIONS[name]) for name in names}
        sets.append(ProbeSet(maker.dataset(list(masks)), masks))
        repeats = maker.repeats() if "dup" in names else None
        _check_runs(model, sets[-1].data, repeats)
    for name, value in given:
        if isinstance(value, str) and value in known:
            continue
        if isinstance(value, str) and not value.startswith("hf:") and not Path(value).exists():
            raise HeadgaugeError(
                f"{value} is neither a file nor a probe of this model "
                f"({short_list(known) or 'none'})."
            )
        data = fitted(model, read_data(value, spec, options))
        notes += [f"Probe {name}: {note}" for note in data.notes]
        masks = {name if m == MAIN else m: (m, data.info.description) for m in data.n_scored}
        sets.append(ProbeSet(data, masks))
    every = [name for one in sets for name in one.masks]
    every += [name for name in (main.n_scored if main else ()) if name != MAIN]
    if twice := [name for name in every if every.count(name) > 1]:
        raise HeadgaugeError(f"Two probes are named {twice[0]!r}; rename one.")
    return Plan(sets, repeats, notes)


def _check_runs(model: Attached, data: Dataset, repeats: builtin.Repeats | None) -> None:
    """A model may take only some lengths, and the built-in probes choose their own."""
    one_of_each = dict(zip(data.lengths, range(data.size), strict=True)).values()
    tried = [data.batch([i]).inputs for i in one_of_each]
    for inputs in [*tried, *([{"input_ids": repeats.ids[:1]}] if repeats else [])]:
        if reason := why_not(model, inputs):
            raise Unsupported(
                f"The model cannot run on the {inputs['input_ids'].shape[1]} tokens of a built-in "
                f"probe ({reason}); name data of your own with {option('probes')}."
            )


def _named(probes: Any) -> list[tuple[str, Any]]:
    if isinstance(probes, str | os.PathLike):
        probes = [probes]
    if isinstance(probes, Mapping) and not {"input_ids", "pixel_values"} & probes.keys():
        return [(str(name), value) for name, value in probes.items()]
    if isinstance(probes, list | tuple) and all(isinstance(p, str | os.PathLike) for p in probes):
        return [(Path(probe).stem, probe) for probe in dict.fromkeys(probes)]
    return [("probe", probes)]


def sweep_probes(
    plan: Plan, engine_for: Callable[[Dataset], Engine], effort: Effort
) -> dict[str, Swept]:
    swept = {}
    for probes in plan.sets:
        engine = engine_for(probes.data)
        by_mask = ablations(engine, engine.heads, effort, "Probes")
        for name, (mask, description) in probes.masks.items():
            swept[name] = Swept(engine, by_mask[mask], mask, description)
    return swept
