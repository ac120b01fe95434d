"""Finds the pruned shapes that a family's ordinary config can state, so that no code is needed.

Nothing is known about a family beforehand. Each shape is tried, by building a twin from the config.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from headgauge.errors import CheckFailed, HeadgaugeError, Unsupported
from headgauge.heads import Head
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.mlp import Mlp
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.adapters import adapters_in, merge_adapters
from headgauge.models.hooking.copying import independent_copy
from headgauge.models.layout.attach import attach_module
from headgauge.models.layout.families import family_of
from headgauge.models.layout.locate import LayoutError, locate
from headgauge.models.surgery.config_keys import head_changes, width_keys
from headgauge.models.surgery.cut import Surgery, cut, evenly_grouped, head_counts
from headgauge.models.surgery.modeling_pruned import ConfigView, has_own_code
from headgauge.models.surgery.neurons import mlps_named
from headgauge.models.surgery.record import by_head_size
from headgauge.models.surgery.twin import difference, restate, skeleton
from headgauge.spelling import option

_LAYERS_OF_LARGEST_GEMMA = {"gemma2": 46, "gemma3_text": 62}  # llama.cpp tells that model by them.


def head_shapes(model: Attached) -> dict[int, int]:
    """Returns each smaller count of heads in a layer that can be stated, with its key-value heads.

    All key-value heads stay where they divide the count. Otherwise whole groups go.
    """
    model = _as_it_will_be_cut(model)
    refusal = f"An ordinary {family_of(model.module)} config cannot state fewer heads"
    if why := _why_runtimes_need_all_heads(model):
        raise Unsupported(f"{refusal}, since {why}.")
    layer_counts = {(len(site.heads), len(site.kv_heads)) for site in model.sites}
    if len(layer_counts) > 1:
        raise Unsupported(f"{refusal} in layers that differ as these do.")
    old_n_heads, old_n_kv_heads = layer_counts.pop()
    group_size = old_n_heads // old_n_kv_heads
    shapes = {}
    for n_heads in range(1, old_n_heads):
        if n_heads % old_n_kv_heads == 0:
            n_kv_heads = old_n_kv_heads
        elif n_heads % group_size == 0:
            n_kv_heads = n_heads // group_size
        else:
            continue
        if _builds(model, n_heads, n_kv_heads):
            shapes[n_heads] = n_kv_heads
    if not shapes:
        raise Unsupported(f"{refusal} of the same size.")
    largest = max(shapes)
    if why := _difference_after_cut(model, _last_heads(model, largest, shapes[largest])):
        raise Unsupported(f"{refusal}, since {why}.")
    return shapes


def _why_runtimes_need_all_heads(model: Attached) -> str | None:
    """Says in a clause what other runtimes would work out from the count of heads, if anything.

    They read only the keys that a family's config defines, though transformers may heed more.
    """
    if "text" not in model.spec.modalities:
        return None
    module: Any = model.module
    config = module.config.get_text_config()
    defined_keys = inspect.signature(type(config).__init__).parameters
    if "num_key_value_heads" in defined_keys and "head_dim" not in defined_keys:
        return "it has no key for their size, which llama.cpp and vLLM work out from their number"
    scale = getattr(config, "query_pre_attn_scalar", None)
    is_largest_gemma = (
        scale and _LAYERS_OF_LARGEST_GEMMA.get(config.model_type) == config.num_hidden_layers
    )
    if scale and (
        is_largest_gemma
        or scale == config.hidden_size // config.num_attention_heads != config.head_dim
    ):
        return "llama.cpp would work out the scale of this model's attention from their number"
    return None


def check_heads(model: Attached, heads: Sequence[Head]) -> None:
    """Refuses, naming the nearest shape, unless the config can state the model without `heads`."""
    model = _as_it_will_be_cut(model)
    shapes = head_shapes(model)
    keep = {
        site.name: [head for head in site.heads if Head(layer, head) not in heads]
        for layer, site in enumerate(model.sites)
    }
    if _can_state(model, keep):
        return
    old_n_heads, old_n_kv_heads = len(model.sites[0].heads), len(model.sites[0].kv_heads)
    removed_per_layer = len(heads) / len(model.sites)
    nearest = min(shapes, key=lambda n_heads: abs(old_n_heads - n_heads - removed_per_layer))
    if old_n_kv_heads == old_n_heads:
        how = ""
    elif shapes[nearest] == old_n_kv_heads:
        how = ", equally many from each key-value group"
    else:
        how = ", whole groups"
    raise HeadgaugeError(
        "An ordinary config cannot state the model without these heads. The nearest shape has "
        f"{nearest} of {old_n_heads} in every layer: remove {old_n_heads - nearest} from each"
        f"{how}, or leave out {option('stock', True)}."
    )


def check_neurons(model: Attached, mlps: Sequence[Mlp]) -> None:
    """Refuses unless the config can state these MLPs with equally many neurons gone from each."""
    require_ordinary(model)
    width_keys(model, mlps)  # It raises where there are none.


@contextmanager
def restating(
    model: Attached,
    heads: Mapping[str, Sequence[int]],
    neurons: Mapping[str, Sequence[int]],
    blocks_gone: Collection[str],
) -> Iterator[None]:
    """Surrounds the cut that leaves these units, and then makes the config state the new shape."""
    require_ordinary(model)
    changes = head_changes(model, heads)
    for key, mlps in width_keys(model, mlps_named(model, neurons), blocks_gone).items():
        changes[key] = len(neurons[mlps[0].name])
    stacks = by_head_size(model.sites)
    yield
    if why := difference(model, changes):
        raise CheckFailed(f"No ordinary config states the pruned model, since {why}.")
    restate(model.module, changes, Surgery())
    for attributes in map(vars, model.module.modules()):
        attributes.pop("kept_blocks", None)
        if isinstance(attributes.get("config"), ConfigView):
            attributes["config"] = attributes["config"].shared
    # A layout that declares a count of heads would not find them again.
    if model.finder and any(isinstance(site.architecture.n_heads, int) for site in model.sites):
        reattached = attach_module(model.module, architecture=stacks, example=model.example)
        model.finder = reattached.finder


def require_ordinary(model: Attached) -> None:
    """Refuses a model that transformers cannot build from a config alone."""
    model_class = type(model.module)
    if not is_transformers(model.module):
        why = "is no model of the transformers library; give one, or its folder, or"
    elif hasattr(model_class, "stock_class"):
        why = "was pruned into a shape that needs code; prune its source, or"
    elif has_own_code(model_class):
        why = "brings its own code;"
    else:
        return
    raise Unsupported(
        f"No ordinary checkpoint can be made, since {model_class.__name__} {why} leave out "
        f"{option('stock', True)}."
    )


def _as_it_will_be_cut(model: Attached) -> Attached:
    """Returns the model, or a copy with its adapters merged."""
    require_ordinary(model)
    if not adapters_in(model.module):
        return model
    module = independent_copy(model.module)
    merge_adapters(module)
    return attach_module(module, architecture=model.architecture, example=model.example)


def _can_state(model: Attached, keep: Mapping[str, Sequence[int]]) -> bool:
    """Says whether a changed config gives exactly the model with the heads `keep`."""
    if not all(evenly_grouped(site, keep[site.name]) for site in model.sites):
        return False
    layer_counts = {head_counts(site, keep[site.name]) for site in model.sites}
    if len(layer_counts) != 1:
        return False
    n_heads, n_kv_heads = layer_counts.pop()
    return _builds(model, n_heads, n_kv_heads) and not _difference_after_cut(model, keep)


def _last_heads(model: Attached, n_heads: int, n_kv_heads: int) -> dict[str, list[int]]:
    """Picks heads to keep for a trial: the last, so that whatever goes by a head's place shows."""
    keep = {}
    for site in model.sites:
        places = site.groups[-n_kv_heads:, -(n_heads // n_kv_heads) :]
        keep[site.name] = sorted(site.heads[place] for place in places.flatten().tolist())
    return keep


def _builds(model: Attached, n_heads: int, n_kv_heads: int) -> bool:
    """Says whether a changed config gives every layer so many heads of the old size."""
    if not n_heads:
        return False
    keep = _last_heads(model, n_heads, n_kv_heads)
    twin = skeleton(model.module, head_changes(model, keep))
    if twin is None:
        return False
    try:
        sites = [site for stack in by_head_size(model.sites) for site in locate(twin, stack)]
    except LayoutError:
        return False
    layer_counts = {(len(site.heads), len(site.kv_heads)) for site in sites if site.name in keep}
    return layer_counts == {(n_heads, n_kv_heads)}


def _difference_after_cut(model: Attached, keep: Mapping[str, Sequence[int]]) -> str | None:
    """Cuts the model for a moment, and says how its twin differs from it, if it does."""
    changes = head_changes(model, keep)
    surgery = Surgery()
    try:
        cut(model.sites, keep, surgery)
        return difference(model, changes)
    finally:
        surgery.undo()
