"""Finds the blocks that may go whole, with all the heads and neurons in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headgauge.errors import Unsupported, first_line, raise_if_out_of_memory
from headgauge.models.architecture import Architecture
from headgauge.models.attached.alignment import alignment_heads
from headgauge.models.attached.model import Attached
from headgauge.models.attached.points import Point
from headgauge.models.surgery.narrowing import SHAPE_ERRORS
from headgauge.pruning.cache import writes_with_a_cache
from headgauge.pruning.draft import Draft
from headgauge.pruning.shipping.surgery import check_cut, check_depth, cutting
from headgauge.pruning.units import BLOCK, Removal, joined, unit_points, units_at


@dataclass(frozen=True, eq=False)
class WholeBlock:
    """Describes a block that may go, unless it is the last with one of its kinds of attention."""

    point: Point
    removal: Removal  # The block itself, and every unit in it.
    # For each kind of attention in it, the blocks that have that kind. It is among them.
    alike: Sequence[frozenset[Point]]

    def may_follow(self, gone: set[Point]) -> bool:
        return self.point not in gone and all(len(blocks - gone) > 1 for blocks in self.alike)


def removable_blocks(model: Attached, reached: Sequence[int]) -> list[WholeBlock]:
    """Returns the blocks that can be cut out, in the lists of the sites `reached`.

    Where none can, it raises `Unsupported` with the reason.
    """
    if model.shares_blocks:
        raise Unsupported("Its blocks run several times in a pass.")
    writes = writes_with_a_cache(model)
    removable: list[WholeBlock] = []
    reason = Unsupported("No stack has a block to spare.")
    for block_list in dict.fromkeys(model.sites[layer].block_list for layer in reached):
        numbers = [n for n, block in enumerate(model.blocks) if block.site.block_list is block_list]
        candidates = list(_candidates(model, numbers))
        # Cutting a block moves each later one up by a place. If they all work there, then any of
        # them may go too, so the first block that passes settles the rest.
        for first, block in enumerate(candidates):
            try:
                _check(Draft(model, block.removal))
                if writes:
                    _check_writing(model, most_blocks(candidates[first:]))
            except Unsupported as why:
                reason = why
            else:
                removable += candidates[first:]
                break
    if not removable:
        raise reason
    return removable


def most_blocks(blocks: Sequence[WholeBlock]) -> list[WholeBlock]:
    """Returns as many of `blocks` as can go together, which leaves the earliest."""
    taken: list[WholeBlock] = []
    for block in reversed(blocks):
        if block.may_follow({earlier.point for earlier in taken}):
            taken.append(block)
    return taken


def _candidates(model: Attached, numbers: Sequence[int]) -> Iterator[WholeBlock]:
    """Yields the blocks `numbers`, but none whose heads time words or that nothing can replace."""
    blocks_with: dict[Architecture, set[Point]] = {}
    for layer, site in enumerate(model.sites):
        block = Point(model.block_number(Point(layer)), BLOCK)
        blocks_with.setdefault(site.architecture, set()).add(block)
    for number in numbers:
        sites = [site for site in model.sites if site.block is model.blocks[number].module]
        inside = [point for point in unit_points(model) if model.block_number(point) == number]
        removal: dict[Point, Sequence[int]] = {Point(number, BLOCK): (0,)}
        removal |= {point: tuple(range(units_at(model, point).count)) for point in inside}
        alike = [frozenset(blocks_with[site.architecture]) for site in sites]
        whole = WholeBlock(Point(number, BLOCK), removal, alike)
        if whole.may_follow(set()) and not any(alignment_heads(model, site) for site in sites):
            yield whole


def _check(draft: Draft) -> None:
    try:
        check_cut(draft)
        check_depth(draft)
    except (*SHAPE_ERRORS, TypeError, AttributeError, KeyError) as failure:
        raise_if_out_of_memory(failure)
        raise Unsupported(f"Its code needs every block ({first_line(failure)}).") from failure


def _check_writing(model: Attached, blocks: Sequence[WholeBlock]) -> None:
    """Refuses unless `generate()` runs without these. T5 sizes its cache by the encoder's depth."""
    with cutting(Draft(model, joined(*(block.removal for block in blocks)))) as shallower:
        if not writes_with_a_cache(shallower):
            raise Unsupported("With fewer blocks, it could not write with a cache.")
