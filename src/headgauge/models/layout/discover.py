"""Finds the heads of a model that is in no table, by trying layouts until one is proved.

Names and sizes only suggest what to try. `trace` records a forward pass, `candidates` lists the
layouts that fit a layer, `search` puts them to the proof, and `stacks` gathers the results.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from headgauge.errors import HeadgaugeError, raise_if_out_of_memory, short_list
from headgauge.models.architecture import Architecture
from headgauge.models.attached.site import Site
from headgauge.models.layout.boundaries import prove_by_queries
from headgauge.models.layout.candidates import partial_layouts, value_layouts
from headgauge.models.layout.locate import LayoutError, site_in
from headgauge.models.layout.reuse import link_to_lenders
from headgauge.models.layout.search import Layouts, LayoutSearch
from headgauge.models.layout.stacks import as_stacks
from headgauge.models.layout.trace import ModelTrace, attends, nested, relative, within


@dataclass(frozen=True)
class Discovery:
    """Holds the layout that was discovered, and what it does not cover."""

    stacks: tuple[Architecture, ...]
    left_out: tuple[str, ...]  # Modules that look like attention, where nothing was proved.


def discover(model: nn.Module, run: Callable[[], Any]) -> Discovery:
    """Returns where the heads of `model` are, or raises with what was tried.

    `run` runs the model on an example that reaches all of its attention.
    """
    trace = ModelTrace(model, run)
    layouts, failures = _first_search_that_succeeds(trace)
    layouts |= _layouts_that_reuse_values(trace, layouts)
    turn = {trace.paths[module]: number for number, module in enumerate(trace.calls)}
    layouts = {path: layouts[path] for path in sorted(layouts, key=lambda path: turn.get(path, 0))}
    return Discovery(as_stacks(trace, layouts), _left_out(trace, layouts, failures))


def _first_search_that_succeeds(trace: ModelTrace) -> tuple[Layouts, dict[str, str]]:
    """Returns the layouts and the failures of the first search that proves anything."""
    usual = LayoutSearch(trace, value_layouts, needs_softmax=True)
    fused_with_mlp = LayoutSearch(trace, partial_layouts, needs_softmax=True)
    # This comes last: a hybrid's recurrent layers mix positions too, and are slow to rule out.
    without_softmax = LayoutSearch(trace, value_layouts, needs_softmax=False)
    for search in (usual, fused_with_mlp, without_softmax):
        layouts = search.run()
        if layouts:
            return layouts, search.failures
    raise _nothing_proved(trace, usual.failures or without_softmax.failures)


def _nothing_proved(trace: ModelTrace, failures: dict[str, str]) -> HeadgaugeError:
    opening = f"No attention heads could be proved in {type(trace.model).__name__}"
    bare = None if failures else trace.attention_with_bare_matrices()
    if bare is not None:
        return HeadgaugeError(
            f"{opening}, since {bare or 'it'} projects by bare parameters, where no hook reaches; "
            "hold its projections as nn.Linear layers."
        )
    # What failed in a whole block says less than what failed in its attention.
    innermost = [
        failure
        for path, failure in failures.items()
        if not any(other != path and within(other, path) for other in failures)
    ]
    tried = (
        short_list(innermost, 2) or "no linear layer gives values that are mixed across positions"
    )
    return HeadgaugeError(
        f"{opening} (tried: {tried}); say where they are with a headgauge.Architecture."
    )


def _left_out(trace: ModelTrace, layouts: Layouts, failures: Iterable[str]) -> tuple[str, ...]:
    """Returns the unproved modules in which a search failed, or which have a proved one's class."""
    attention_classes = {type(trace.module_at(path)) for path in layouts}
    of_those_classes = [
        path
        for module, path in trace.paths.items()
        if module in trace.calls and type(module) in attention_classes
    ]
    suspects = dict.fromkeys([*failures, *of_those_classes])
    return tuple(path for path in suspects if not any(nested(path, proved) for proved in layouts))


def _layouts_that_reuse_values(trace: ModelTrace, layouts: Layouts) -> Layouts:
    """Returns the layout of each further attention module whose values come from a proved one."""
    head_sizes = list(dict.fromkeys(layout.d_head for layout in layouts.values()))
    sites: dict[str, Site] = {}
    attending: list[str] = []
    for module, call in reversed(trace.calls.items()):  # Inner modules come before their parents.
        path = trace.paths[module]
        if path in layouts:
            sites[path] = site_in(module, 0, layouts[path])
            continue
        if any(nested(path, proved) for proved in layouts):
            continue
        if any(within(inner, path) for inner in attending):
            continue
        candidates = _reusing_candidates(trace, path, head_sizes)
        if not candidates or not attends(module, call):
            continue
        attending.append(path)
        for layout in candidates:
            try:
                site = site_in(module, 0, layout)
                prove_by_queries(site, call)
            except (LayoutError, RuntimeError) as error:
                raise_if_out_of_memory(error)
                continue
            sites[path] = site
            break
    link_to_lenders(list(reversed(sites.values())), trace.run)
    return {path: site.architecture for path, site in sites.items() if site.lender}


def _reusing_candidates(
    trace: ModelTrace, attention: str, head_sizes: Sequence[int | str | None]
) -> list[Architecture]:
    """Returns layouts with the module's last linear layer as O, and an earlier one as Q."""
    linears = trace.linears_in(attention)
    if not linears:
        return []
    *earlier, out = linears
    queries = [q for q in earlier if trace.enclosing_module(q, out) == attention]
    return [
        Architecture(
            blocks="",
            q=relative(q, attention),
            out=relative(out, attention),
            d_head=d_head,
            fusion="reused",
        )
        for q, d_head in itertools.product(queries, head_sizes)
    ]
