"""Parts weights that several modules share, so that one module's can change alone."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn


def untie(root: nn.Module, parts: Iterable[nn.Module]) -> None:
    """Gives the modules in `parts` their own copy of each parameter that another in `root` has."""
    holders: dict[int, set[nn.Module]] = defaultdict(set)
    for module in root.modules():
        for parameter in module.parameters(recurse=False):
            holders[parameter.data_ptr()].add(module)
    for module in (module for part in parts for module in part.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            sharing = holders[parameter.data_ptr()]
            sharing.discard(module)
            if sharing and parameter.numel():
                own_copy = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
                module.register_parameter(name, own_copy)


def state_untied_embeddings(model: Any) -> None:
    """Makes a transformers model's config say so if its unembedding has a weight of its own."""
    unembedding = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if unembedding is not None and unembedding.weight is not model.get_input_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
