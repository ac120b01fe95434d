"""Searches a traced model for linear layers that act as the values and output of attention.

It tries the layouts that fit their shapes, and keeps the first that is proved.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from headgauge.errors import Unsupported, first_line, raise_if_out_of_memory
from headgauge.models.architecture import Architecture
from headgauge.models.attached.site import Site
from headgauge.models.layout.candidates import tied_layouts, with_query_key
from headgauge.models.layout.locate import LayoutError, site_in
from headgauge.models.layout.prove import NoHeadBoundary, prove
from headgauge.models.layout.trace import ModelTrace, parent, relative, within

Layouts = dict[str, Architecture]  # The layout of each attention module, by that module's path.
# Yields the layouts that fit a layer, from its path, its number of rows and the width of `z`.
Candidates = Callable[[str, int, int | None], Iterator[Architecture]]

_Build = tuple[object, ...]  # What modules have in common where one layout would fit them all.

_LOOK_BACK = 7  # V is looked for among this many linear layers that ran last before O.


class LayoutSearch:
    """Searches one model with one source of candidate layouts.

    Throughout, `attention`, `v` and `out` are paths from the model: of a supposed attention
    module, of the layer that may give its values, and of the layer that may read its heads.

    Attributes:
        failures: What was tried in vain in each module, as a clause, by the module's path.
    """

    def __init__(self, trace: ModelTrace, candidates: Candidates, *, needs_softmax: bool) -> None:
        self.trace = trace
        self.candidates = candidates
        self.needs_softmax = needs_softmax
        self.failures: dict[str, str] = {}
        self._layout_of_build: dict[_Build, Architecture | None] = {}

    def run(self) -> Layouts:
        """Returns the proved layouts. Those without an output projection are the last resort."""
        return self._with_output_projection() or self._without_output_projection()

    def _with_output_projection(self) -> Layouts:
        """Tries each linear layer as O, with each of the layers that ran just before it as V."""
        layouts = _with_a_module_for_each_head(self.trace)
        linears = list(self.trace.linears)
        for place, out in enumerate(linears):
            owner = self.trace.module_at(parent(out))
            if isinstance(owner, nn.MultiheadAttention):
                layouts[parent(out)] = Architecture(
                    blocks="", qkv="in_proj_weight", out="out_proj", d_head=owner.head_dim
                )
                continue
            earlier = linears[max(0, place - _LOOK_BACK) : place]
            for attention, v in self._nearest_first(earlier, out):
                if any(within(proved, attention) for proved in layouts):
                    continue
                layout = self._layout_of(attention, v, out, earlier)
                if layout:
                    layouts[attention] = layout
                    break
        return layouts

    def _nearest_first(self, earlier: Sequence[str], out: str) -> list[tuple[str, str]]:
        """Pairs each possible V with the module that holds it and `out`, innermost module first."""
        pairs = []
        for v in reversed(earlier):
            attention = self.trace.enclosing_module(v, out)
            if attention is not None:
                pairs.append((attention, v))
        return sorted(pairs, key=lambda pair: -len(pair[0]))

    def _without_output_projection(self) -> Layouts:
        """Tries each linear layer as V, where its parent would return the heads side by side."""
        layouts: Layouts = {}
        for v in self.trace.linears:
            attention = parent(v)
            if attention in layouts or not self.trace.can_repeat(attention):
                continue
            layout = self._layout_of(attention, v, None, list(self.trace.linears))
            if layout:
                layouts[attention] = layout
        return layouts

    def _layout_of(
        self, attention: str, v: str, out: str | None, nearby: Sequence[str]
    ) -> Architecture | None:
        """Returns a proved layout with this V and O, if any. Q and K are sought among `nearby`.

        Modules of the same build share one search. That is safe, since each is proved by itself
        when the model is attached.
        """
        build = self._build_of(attention, v, out)
        if build in self._layout_of_build:
            return self._layout_of_build[build]
        other_paths = [relative(p, attention) for p in nearby if p != v and within(p, attention)]
        try:
            layout = self._search(attention, v, out, other_paths)
        except (RuntimeError, LookupError, AttributeError, TypeError, Unsupported) as error:
            raise_if_out_of_memory(error)
            # A router or a grouped matrix, for example, only looks like a linear layer.
            self.failures[attention] = f"{v}, which failed ({first_line(error)})"
            layout = None
        self._layout_of_build[build] = layout
        return layout

    def _build_of(self, attention: str, v: str, out: str | None) -> _Build:
        """Returns a key that is equal for modules of one class, shapes and numbers of heads."""
        module = self.trace.module_at(attention)
        shapes = tuple(parameter.shape for parameter in module.parameters())
        head_settings = tuple(
            (name, value)
            for name, value in vars(module).items()
            if "head" in name and type(value) is int
        )
        out_path = relative(out, attention) if out else None
        return type(module), relative(v, attention), out_path, shapes, head_settings

    def _search(
        self, attention: str, v: str, out: str | None, other_paths: Sequence[str]
    ) -> Architecture | None:
        """Returns the first layout that is proved, or notes in `failures` why none was."""
        trace = self.trace
        module = trace.module_at(attention)
        z_width = trace.linears[out].n_in if out else None
        layouts = list(self.candidates(relative(v, attention), trace.linears[v].n_out, z_width))
        if not layouts:
            return None
        if not trace.mixes_positions(module, v, out, needs_softmax=self.needs_softmax):
            return None
        if out and trace.has_adapter_beside(out):
            self.failures[attention] = f"{out}, past which an adapter reads the heads; merge it"
            return None
        layouts += tied_layouts(layouts, other_paths)

        near_miss = None
        for layout in self._with_output(layouts, attention, out):
            holds_without_query_key = True
            try:
                _prove_layout(trace, module, layout)
            except NoHeadBoundary as error:  # Q and K may yet show the boundary.
                holds_without_query_key = False
                near_miss = str(error)
            except LayoutError:
                continue
            complete = _first_proved_whole(trace, module, with_query_key(layout, other_paths))
            if complete:
                return complete
            if holds_without_query_key:
                return layout

        attempt = f"{len(layouts)} layouts of {v} read by {out or 'no projection'}"
        if near_miss and out:  # It says more than any earlier failure in this module.
            self.failures[attention] = f"{attempt}, where {near_miss}"
        elif attention not in self.failures:
            self.failures[attention] = f"{attempt}, where no gauge on the values carried through"
        return None

    def _with_output(
        self, layouts: Sequence[Architecture], attention: str, out: str | None
    ) -> Iterator[Architecture]:
        """Yields each layout with `out` filled in, and again with a tap before any norm there."""
        if out is None:
            yield from layouts
            return
        norm = self.trace.norm_feeding(self.trace.linears[out].module, attention)
        for layout in layouts:
            with_out = replace(layout, out=relative(out, attention))
            yield with_out
            if norm:
                yield replace(with_out, tap=relative(norm, attention))


def _with_a_module_for_each_head(trace: ModelTrace) -> Layouts:
    """Returns the layouts of attention modules that hold a list with a module for each head."""
    layouts = {}
    for module, path in trace.paths.items():
        if not _may_be_list_of_heads(trace, module) or not trace.can_repeat(parent(path)):
            continue
        attention = trace.module_at(parent(path))
        layout = _first_proved_whole(trace, attention, _layouts_of_head_list(trace, path))
        if layout:
            layouts[parent(path)] = layout
    return layouts


def _may_be_list_of_heads(trace: ModelTrace, module: nn.Module) -> bool:
    """Returns whether `module` is a list whose entries read one input, with three layers each."""
    if not isinstance(module, nn.ModuleList) or any(head not in trace.flows for head in module):
        return False
    n_inputs = len({id(trace.flows[head].input) for head in module})
    return n_inputs == 1 and len(trace.linears_in(f"{trace.paths[module]}.0")) == 3


def _layouts_of_head_list(trace: ModelTrace, head_list: str) -> Iterator[Architecture]:
    """Yields each way to give a head's three layers their roles, with each other layer as O."""
    attention = parent(head_list)
    first_head = f"{head_list}.0"

    def in_every_head(linear: str) -> str:
        return f"{relative(head_list, attention)}.*.{relative(linear, first_head)}"

    outs = [relative(p, attention) for p in trace.linears_in(attention) if not within(p, head_list)]
    for out in (*outs, None):
        for v, q, k in itertools.permutations(trace.linears_in(first_head)):
            yield Architecture(
                blocks="",
                q=in_every_head(q),
                k=in_every_head(k),
                v=in_every_head(v),
                out=out,
                d_head=trace.linears[v].n_out,
            )


def _first_proved_whole(
    trace: ModelTrace, attention: nn.Module, layouts: Iterator[Architecture]
) -> Architecture | None:
    """Returns the first of `layouts` of which Q and K are proved, as well as V and O."""
    for layout in layouts:
        try:
            if "q" in _prove_layout(trace, attention, layout).rows:
                return layout
        except LayoutError:
            continue
    return None


def _prove_layout(trace: ModelTrace, attention: nn.Module, layout: Architecture) -> Site:
    """Returns the proved site, or raises LayoutError if V and O are not as `layout` says."""
    site = site_in(attention, 0, layout)
    prove(site, trace.calls[attention])
    return site
