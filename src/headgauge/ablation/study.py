"""Runs an ablation as users ask for it: sanity check, sweep or race, noise floor and group."""

from collections.abc import Sequence
from dataclasses import replace

from headgauge.ablation.assisted import Effort, ablations
from headgauge.ablation.joint import JointTrial
from headgauge.ablation.noise import noise_floor
from headgauge.ablation.race import race, tied_at_the_line
from headgauge.ablation.sanity.check import check_sanity_aloud
from headgauge.batch import MAIN
from headgauge.engine.engine import Engine
from headgauge.heads import Head, head_names
from headgauge.results.ablation import Ablation
from headgauge.results.layers import measured


def whole_sweep(engine: Engine, effort: Effort, *, with_work: bool = False) -> dict[str, Ablation]:
    """Ablates every head on every mask. The main mask gets the sanity check and noise floor.

    `with_work` adds `beyond_mean` to it, if the engine zeroes heads.
    """
    sanity = check_sanity_aloud(engine)
    by_mask = ablations(engine, engine.heads, effort, with_work=with_work)
    if MAIN not in by_mask:
        return by_mask
    main = replace(by_mask[MAIN], sanity=sanity, noise_floor=noise_floor(engine, engine.heads))
    return by_mask | {MAIN: main}


def study(
    engine: Engine,
    heads: Sequence[Head],
    effort: Effort,
    *,
    top: int | None,
    together: bool,
    keep_only: bool,
) -> Ablation:
    """Does the work of `hg.ablate`, on the data's first mask."""
    sanity = check_sanity_aloud(engine)
    if top:
        ablation = race(engine, heads, top, effort)
    else:
        ablation = ablations(engine, heads, effort)[engine.masks[0]]
    ablation = replace(ablation, sanity=sanity, noise_floor=noise_floor(engine, heads))
    if top:
        tied = head_names(engine.model.layers, tied_at_the_line(ablation, top))
        return replace(ablation, raced_top=top, tied=tied)
    if together or keep_only:
        restore = heads if together and len(heads) > 1 else ()
        trial = JointTrial(engine, heads, seed=effort.seed, keep_only=keep_only, restore=restore)
        return replace(ablation, joint=trial.on_all_data(measured(ablation.delta)))
    return ablation
