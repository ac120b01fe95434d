"""Locates and proves all the attention sites of a model, again whenever the model has changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.architecture import Architecture
from headgauge.models.attached.calling import Interface
from headgauge.models.attached.conventions import first_example, keeps_examples_apart
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.site import Site
from headgauge.models.hooking.attention_kernel import any_dtype_attention
from headgauge.models.hooking.patching import evaluating, matmul_precision
from headgauge.models.hooking.standing import unedited
from headgauge.models.hooking.tracing import Call, hooks_firing, record_calls
from headgauge.models.layout.boundaries import prove_by_queries
from headgauge.models.layout.locate import KeptHeads, LayoutError, kept_heads, locate
from headgauge.models.layout.mlps import find_mlps
from headgauge.models.layout.prove import prove
from headgauge.models.layout.reuse import link_to_lenders


@contextmanager
def running_exactly(model: nn.Module) -> Iterator[None]:
    """Runs `model` in eval mode, with every digit of its dtype, and without a user's edits."""
    with evaluating(model), matmul_precision(tf32=False), unedited():
        yield


@contextmanager
def running_in_full_view(interface: Interface, bypassed: Iterable[nn.Module]) -> Iterator[None]:
    """Makes every hook fire, and afterwards undoes what the model has done to itself."""
    with hooks_firing(bypassed), interface.self_changes.undone():
        yield


@contextmanager
def ready_for_trials(
    model: nn.Module, interface: Interface, bypassed: Iterable[nn.Module]
) -> Iterator[None]:
    """Runs `model` exactly, with attention that takes float32, and in full view."""
    with (
        running_exactly(model),
        any_dtype_attention(model),
        running_in_full_view(interface, bypassed),
    ):
        yield


@dataclass(frozen=True, kw_only=True, eq=False)
class ProvingFinder:
    """Finds the sites and MLPs of a model in memory, and returns only what it has proved."""

    model: nn.Module
    interface: Interface
    stacks: Sequence[Architecture]
    source: str  # Where `stacks` come from, in words.
    pruning_record: KeptHeads | None  # What the model held when `stacks` were chosen.
    bypassed: frozenset[nn.Module]  # The model calls their `forward` itself.

    def sites(self) -> list[Site]:
        """Returns the proved sites in order of execution, or says why the layout does not fit."""
        try:
            with ready_for_trials(self.model, self.interface, self.bypassed):
                sites = self._proved_sites()
        except LayoutError as error:
            raise HeadgaugeError(
                f"The layout ({self.source}) does not fit {type(self.model).__name__}: "
                f"{str(error).rstrip('.')}."
            ) from error
        for site in sites:
            site.bypassed = self.bypassed
        return sites

    def mlps(self, sites: Sequence[Site]) -> list[Mlp]:
        """Returns the proved MLPs in the blocks of the sites' stacks, in order of execution."""
        with ready_for_trials(self.model, self.interface, self.bypassed):
            return find_mlps(sites, self.interface.run_example)

    def _proved_sites(self) -> list[Site]:
        site_of = self._locate()
        calls = record_calls(site_of, self.interface.run_example)
        _check_all_ran(site_of.values(), calls)
        sites = [site_of[attention] for attention in calls]
        with_heads = [site for site in sites if site.heads]
        _prove_each(with_heads, calls)
        unlinked = link_to_lenders(with_heads, self.interface.run_example)
        if unlinked:
            names = short_list(site.name for site in unlinked)
            raise LayoutError(f"no earlier layer's values reach {names}")
        if not is_transformers(self.model):  # That library always has the batch first.
            _check_examples_keep_apart(self.interface)
            _find_batch_axes(with_heads, self.interface)
        return sites

    def _locate(self) -> dict[nn.Module, Site]:
        """Returns the site of each attention module, as the model is at present."""
        stacks = self.stacks
        pruning_record = kept_heads(self.model)
        if pruning_record != self.pruning_record:
            # A declared head count would no longer hold, so pruning leaves a layout that does.
            stacks = getattr(self.model, "headgauge_architecture", stacks)
        site_of = {}
        for stack in stacks:
            for site in locate(self.model, stack, pruning_record):
                site_of[site.attention] = site
        if len({site.name for site in site_of.values()}) < len(site_of):
            raise LayoutError("two stacks give their layers the same names; set stack= on each")
        _check_own_taps(site_of.values())
        return site_of


def _check_own_taps(sites: Iterable[Site]) -> None:
    """Refuses sites whose heads pass through one module, where a hook could not tell them apart."""
    first_with: dict[nn.Module, Site] = {}
    for site in sites:
        first = first_with.setdefault(site.tap_module or site.attention, site)
        if first is not site:
            raise LayoutError(
                f"{first.name} and {site.name} share one output projection; give each a module of "
                "its own, whose weight they may share"
            )


def _check_all_ran(sites: Iterable[Site], calls: Mapping[nn.Module, Call]) -> None:
    # A decoder that runs without an encoder never calls its cross-attention.
    must_run = [site for site in sites if site.architecture.stack != "cross"]
    idle = [site.name for site in must_run if site.attention not in calls]
    if idle:
        raise LayoutError(f"the attention of {short_list(idle)} was never called")


def _prove_each(sites: Sequence[Site], calls: Mapping[nn.Module, Call]) -> None:
    """Proves every site. Q and K take many trials, so sites of one build share that verdict."""
    query_key_verdicts: dict[tuple[Architecture, int, int], bool] = {}
    for site in sites:
        call = calls[site.attention]
        build = (site.architecture, len(site.heads), len(site.kv_heads))
        try:
            if site.architecture.fusion == "reused":
                prove_by_queries(site, call)
            else:
                prove(site, call, query_key_verdict=query_key_verdicts.get(build))
        except LayoutError as error:
            raise LayoutError(f"in {site.name}, {error}") from error
        query_key_verdicts[build] = "q" in site.rows


def _check_examples_keep_apart(interface: Interface) -> None:
    has_batch_axis = len(interface.run(first_example(interface.example))) == 1
    if not has_batch_axis or not keeps_examples_apart(interface.run, interface.example):
        raise LayoutError(
            "its output for one example depends on the others in the batch; wrap it so that "
            "the first axis of its input and output is the batch"
        )


def _find_batch_axes(sites: Sequence[Site], interface: Interface) -> None:
    """Sets each site's `seq_first`: the first axis is the batch if it grows with the batch."""
    one_example = first_example(interface.example)
    doubled = {key: tensor.repeat_interleave(2, dim=0) for key, tensor in one_example.items()}
    with_one = _first_axis_at_taps(sites, interface, one_example)
    with_two = _first_axis_at_taps(sites, interface, doubled)
    for site in sites:
        site.seq_first = with_one[site] == with_two[site]


def _first_axis_at_taps(
    sites: Sequence[Site], interface: Interface, inputs: Inputs
) -> dict[Site, int]:
    """Returns the length of the first axis of each site's `z`, in the model's own shape."""
    lengths: dict[Site, int] = {}

    def record(site: Site, z: Tensor) -> Tensor:
        lengths.setdefault(site, len(z))
        return z

    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.tap().raw(partial(record, site)))
        interface.run(inputs)
    return lengths
