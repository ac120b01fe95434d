"""Turns a draft into a model, and checks that cutting is the same as zeroing."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from headgauge.errors import Unsupported, first_line, raise_if_out_of_memory
from headgauge.models.attached.library import network_in
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import adapters_in
from headgauge.models.hooking.tying import untie
from headgauge.models.loading.rewriting import check_rewritable, plain_copy
from headgauge.models.surgery.cut import Surgery
from headgauge.models.surgery.narrowing import SHAPE_ERRORS, failing_line
from headgauge.models.surgery.operation import KeptUnits, cut_out, operate
from headgauge.models.surgery.twin import difference
from headgauge.pruning.draft import Draft
from headgauge.pruning.units import BLOCK, n_units, units_at
from headgauge.spelling import option
from headgauge.tolerances import pass_tolerance, relative_error


def _what_stays(draft: Draft) -> KeptUnits:
    """Returns the units that stay where the draft loses any, as the surgery names them."""
    by_noun: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for point in draft.narrowed:
        units = units_at(draft.model, point)
        by_noun[units.noun][units.name] = units.numbers(draft.kept_units(point))
    return KeptUnits(**by_noun, blocks_gone=draft.removed_block_names)


def _without_other_kinds(draft: Draft, kinds: Collection[str]) -> Draft:
    """Returns a draft that loses only its blocks and units of these `kinds`, and has no refits."""
    gone = {point: units for point, units in draft.gone.items() if point.kind in (*kinds, BLOCK)}
    return Draft(draft.model, gone)


@contextmanager
def cutting(draft: Draft) -> Iterator[Attached]:
    """Yields the model with the draft's units cut out for a moment. It may only be run."""
    if adapters_in(draft.model.module):
        draft = Draft(plain_copy(draft.model), draft.gone)
    surgery = Surgery()
    try:
        cut_out(draft.model, _what_stays(draft), surgery)
        yield draft.model
    finally:
        surgery.undo()


def parameters_saved(draft: Draft) -> float:
    """Returns the share of the model's parameters that cutting the draft's units saves."""
    before = sum(parameter.numel() for parameter in draft.model.module.parameters())
    with cutting(draft) as model:
        return 1 - sum(parameter.numel() for parameter in model.module.parameters()) / before


def check_prunable(model: Attached) -> None:
    model.require("cut")
    check_rewritable(model)


def check_cut(zeroed: Draft) -> None:
    """Cuts the draft's units for a moment, and refuses unless that equals zeroing them."""
    model = zeroed.model
    nouns = {units_at(model, point).noun for point in zeroed.narrowed}
    what = " and ".join(sorted(nouns) + ["blocks"] * bool(zeroed.removed_blocks)).capitalize()
    with model.evaluating(), zeroed.variant.applied(model):
        expected = model.run_example()
    try:
        with cutting(zeroed) as smaller, smaller.evaluating():
            error = relative_error(smaller.run_example(), expected)
        why = f"its output differs by {error:.2g} from that with them zeroed"
    except SHAPE_ERRORS as failure:
        raise_if_out_of_memory(failure)
        error = torch.inf
        why = f"its code does not run with fewer ({first_line(failure)})"
        if line := failing_line(failure):
            why += f". The line to change is {line}, whose sizes should follow from the weights"
    if not error <= pass_tolerance(model.dtype):
        raise Unsupported(
            f"{what} cannot be cut out of {type(model.module).__name__}: {why}. "
            f"With a fraction and {option('keep_shape', True)}, they are zeroed instead."
        )


def check_depth(draft: Draft) -> None:
    """Refuses unless transformers builds from its config the model without the draft's blocks."""
    if draft.removed_blocks and network_in(draft.model.module):
        with cutting(_without_other_kinds(draft, ())) as shallower:
            why = difference(shallower, {})
        if why:
            raise Unsupported(f"The model's config cannot state fewer blocks, since {why}.")


def carry_out(draft: Draft, target: Attached, kinds: Collection[str], *, stock: bool) -> None:
    """Turns `target`, which is the draft's model or a copy of it, into the pruned model.

    Units of these `kinds` are cut out, and any others are zeroed.
    """
    to_cut = _without_other_kinds(draft, kinds)
    kept = _what_stays(to_cut)
    changed = {*draft.narrowed, *draft.refits}
    untie(target.module, [target.blocks[target.block_number(point)].module for point in changed])
    draft.write(target)
    if n_units(to_cut.gone):
        operate(target, kept, stock=stock)
    trained = draft.training.weights if draft.training else {}
    for name, weight in trained.items():
        parameter = target.module.get_parameter(name)
        parameter.data = weight.to(parameter, copy=True)  # The source may share the old values.


def pruned_copy(draft: Draft, kinds: Collection[str], *, stock: bool) -> Attached:
    """Returns the draft as a model of its own, which shares the tensors that stay as they are."""
    check_cut(_without_other_kinds(draft, kinds))
    check_depth(draft)
    changed = [units_at(draft.model, point) for point in {*draft.narrowed, *draft.refits}]
    unshared = [u.reader.module if u.reader.is_module else u.site.block for u in changed]
    new = plain_copy(draft.model, only=unshared)
    carry_out(draft, new, kinds, stock=stock)
    return new
