"""Finds the class that a checkpoint's weights belong to, so that the task head is a trained one."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from headgauge.models.loading.source import Source
from headgauge.models.surgery.pruned import pruned_class
from headgauge.progress import say

# Where the weights fit several alike, the first is taken.
_AUTO_CLASSES = (
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "AutoModelForQuestionAnswering",
    "AutoModelForImageClassification",
    "AutoModelForAudioClassification",
    "AutoModelForCTC",
)


@dataclass(frozen=True)
class _KeyCoverage:
    """Says how well a checkpoint's keys fill the parameters of one model class."""

    head_is_stored: bool  # The class has weights outside its base, and all of them are stored.
    head_is_tied: bool  # Its head needs no weights of its own.
    n_unused_keys: int
    n_unfilled_parameters: int


def model_class(source: Source, config: Any, keys: Collection[str]) -> Any:
    """Returns the class that `config` states, unless the stored `keys` hold another's head."""
    import transformers

    stated_name = (config.architectures or [""])[0]
    is_pruned = hasattr(config, "stock_class")
    if is_pruned and not getattr(config, "pruned_with_code", False):
        return pruned_class(stated_name)
    stated = _stated_class(source, config, stated_name)
    if is_pruned or (stated and _explains_keys(stated, config, keys)):
        return stated
    candidates = _classes_with_stored_head(source, config, keys, or_tied=not stated)
    if not candidates:
        return (
            stated
            or auto_class(source, config, "AutoModel")
            or getattr(transformers, stated_name, None)
            or transformers.AutoModel
        )
    stated_task = stated_name.rpartition("For")[2]
    if not stated_task and vars(config).get("is_decoder"):
        stated_task = "LMHeadModel"

    def misfit(candidate: type) -> tuple[int, bool]:
        coverage = candidates[candidate]
        n_left_over = coverage.n_unused_keys + coverage.n_unfilled_parameters
        return n_left_over, not candidate.__name__.endswith(stated_task)

    best = min(candidates, key=misfit)
    claim = f"names {stated_name}" if stated_name else "names no class"
    say(f"The config of {source.name} {claim}; its weights are those of {best.__name__}.")
    return best


def _explains_keys(model_class: Any, config: Any, keys: Collection[str]) -> bool:
    """Says whether the keys give no reason to look for another class."""
    if not keys:
        return True
    coverage = _coverage(model_class, config, keys)
    return coverage.head_is_stored or not coverage.n_unused_keys


def _classes_with_stored_head(
    source: Source, config: Any, keys: Collection[str], *, or_tied: bool
) -> dict[type, _KeyCoverage]:
    """Returns the family's classes whose head is stored, or failing that those with a tied one."""
    coverages = {}
    for auto in _AUTO_CLASSES:
        candidate = auto_class(source, config, auto)
        if candidate and candidate not in coverages:
            coverages[candidate] = _coverage(candidate, config, keys)
    stored = {cls: coverage for cls, coverage in coverages.items() if coverage.head_is_stored}
    if stored or not or_tied:
        return stored
    return {
        cls: coverage
        for cls, coverage in coverages.items()
        if coverage.head_is_tied and _was_saved_with_head(cls, config, keys)
    }


def _was_saved_with_head(model_class: Any, config: Any, keys: Collection[str]) -> bool:
    stated_name = (config.architectures or [""])[0]
    if "For" in stated_name or "LMHead" in stated_name:
        return True
    # Only a model with a head stores its base under a prefix.
    return any(key.startswith(f"{model_class.base_model_prefix}.") for key in keys)


def auto_class(source: Source, config: Any, auto: str) -> Any:
    """Returns the class that the Auto class named `auto` stands for, or None."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    if source.trust and (target := getattr(config, "auto_map", {}).get(auto)):
        is_in_other_repository = "--" in target
        revision = None if is_in_other_repository else source.revision
        remote_class = get_class_from_dynamic_module(target, source.name, revision=revision)
        remote_class.register_for_auto_class(auto)  # Its code is then saved with it.
        if hasattr(remote_class, "stock_class"):
            return remote_class
        return add_generation_mixin_to_remote_model(remote_class)
    classes = getattr(transformers, auto)._model_mapping.get(type(config), None)
    return classes[0] if isinstance(classes, tuple | list) else classes


def _stated_class(source: Source, config: Any, name: str) -> Any:
    """Returns the class `name`, from trusted code or from transformers, if it takes this config."""
    import transformers

    auto_map = getattr(config, "auto_map", {}) if source.trust else {}
    for auto, target in auto_map.items():
        if auto.startswith("AutoModel") and target.endswith(f".{name}"):
            return auto_class(source, config, auto)
    stock_class = getattr(transformers, name, None)
    config_class = getattr(stock_class, "config_class", None)
    return stock_class if config_class and isinstance(config, config_class) else None


def build(model_class: Any, config: Any) -> Any:
    """Builds a float32 model with random weights, from a model class or an Auto class."""
    from_config = getattr(model_class, "_from_config", None) or model_class.from_config
    return from_config(copy.deepcopy(config), dtype=torch.float32)


def skeleton(model_class: Any, config: Any) -> Any:
    """Builds the model without weights."""
    with torch.device("meta"):
        return build(model_class, config)


def names_of(
    model: Any, keys: Collection[str], tensors: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """Returns the name of the tensor that each stored key fills, after transformers' renamings.

    The names are those of `tensors`, which are by default the model's.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    tensors = tensors or model.state_dict()
    names = {}
    for key in keys:
        renamed = rename_source_key(key, renamings, [], model.base_model_prefix, tensors)[0]
        if renamed in tensors or key in tensors:
            names[key] = renamed if renamed in tensors else key
    return names


def parameters_of(model: Any, keys: Collection[str]) -> dict[str, torch.nn.Parameter]:
    """Returns the parameter that each stored key fills."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    return {key: by_name[name] for key, name in names_of(model, keys).items() if name in by_name}


def _coverage(model_class: Any, config: Any, keys: Collection[str]) -> _KeyCoverage:
    try:
        model = skeleton(model_class, config)
    except (AttributeError, ValueError, TypeError, AssertionError):  # This config cannot build it.
        return _KeyCoverage(
            head_is_stored=False, head_is_tied=False, n_unused_keys=0, n_unfilled_parameters=0
        )
    by_key = parameters_of(model, keys)
    filled = set(by_key.values())
    parameters = set(model.parameters())
    head_parameters = parameters - set(model.base_model.parameters())
    # Biases do not count, since a config may untie one that its checkpoint stores once.
    head_matrices = {parameter for parameter in head_parameters if parameter.ndim > 1}
    return _KeyCoverage(
        head_is_stored=bool(head_matrices) and head_matrices <= filled,
        head_is_tied=not head_matrices and model.get_output_embeddings() is not None,
        n_unused_keys=len(keys) - len(by_key),
        n_unfilled_parameters=len(parameters - filled),
    )
