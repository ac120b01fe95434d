"""Finds a model's preprocessors: its tokenizer, and its image or audio processor."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import InputSpec
from headgauge.data.limits import limits_of
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.sentences import TextPreparer
from headgauge.models.loading import hub
from headgauge.models.loading.source import Source, explained
from headgauge.options import ModelOptions

FILES = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json"),
    "processor": ("preprocessor_config.json", "processor_config.json"),
}


class TimmProcessor:
    """Applies a timm model's evaluation transform, and is called as an image processor is."""

    def __init__(self, model: Any) -> None:
        import timm

        self.settings = timm.data.resolve_model_data_config(model)
        if size := getattr(getattr(model, "patch_embed", None), "img_size", None):
            self.settings["input_size"] = (self.settings["input_size"][0], *size)
        self.transform = timm.data.create_transform(**self.settings)

    def __call__(self, images: Any, return_tensors: str = "pt") -> dict[str, Tensor]:
        return {"pixel_values": torch.stack([self.transform(image) for image in images])}

    def to_dict(self) -> dict[str, Any]:
        return dict(self.settings)


def with_users_preprocessors(spec: InputSpec, model: nn.Module, options: ModelOptions) -> InputSpec:
    """Returns `spec` with the tokenizer and processor that the user passed or named."""
    model_source = _source_of(model, options)
    for kind, load in loaders(spec).items():
        preprocessor: Any = options.get(kind)
        if isinstance(preprocessor, str | os.PathLike):
            name = os.fspath(preprocessor)
            if name == model_source.name:
                preprocessor = load(model_source)  # It is at the model's revision.
            else:
                preprocessor = load(Source(name, trust=model_source.trust))
        if preprocessor is None:
            continue
        spec = replace(spec, given={**spec.given, kind: limits_of(preprocessor)})
        if kind == "tokenizer":
            spec = with_tokenizer(spec, preprocessor)
        else:
            spec = replace(spec, processor=preprocessor)
    return spec


def with_tokenizer(spec: InputSpec, tokenizer: Any) -> InputSpec:
    """Returns `spec` with another tokenizer, which a library that prepares texts then uses too."""
    prepare_text = spec.prepare_text
    if isinstance(prepare_text, TextPreparer) and tokenizer is not spec.tokenizer:
        prepare_text = replace(prepare_text, tokenizer=tokenizer)
    return replace(spec, tokenizer=tokenizer, prepare_text=prepare_text)


def with_models_preprocessors(
    spec: InputSpec, model: nn.Module, options: ModelOptions
) -> InputSpec:
    """Returns `spec` with what it still lacks from the model's files, or with why that failed."""
    if hasattr(model, "pretrained_cfg"):
        return replace(spec, processor=spec.processor or TimmProcessor(model))
    source = _source_of(model, options)
    is_useful = {
        "tokenizer": spec.modalities != ("image",),
        "processor": spec.modalities != ("text",),
    }
    loaded = {}
    failures = {}
    for kind, load in loaders(spec).items():
        if source.name and is_useful[kind] and getattr(spec, kind) is None:
            try:
                loaded[kind] = load(_source_with(kind, model, source))
            except HeadgaugeError as error:  # It matters only if data needs that part.
                failures[kind] = str(error)
    return replace(spec, **loaded, failures=failures)


def _source_with(kind: str, model: nn.Module, source: Source) -> Source:
    """Returns the model's source, or its base's if it is an adapter without that preprocessor."""
    base = vars(model).get("headgauge_source", {}).get("base")
    if base is None:
        return source
    with hub.quiet_transformers(), explained(source.name, source.revision):
        return source if any(source.file(name) for name in FILES[kind]) else base


def _source_of(model: nn.Module, options: ModelOptions) -> Source:
    config = getattr(model, "config", None)
    name = str(getattr(config, "name_or_path", "") or "")
    return Source(name, getattr(config, "_commit_hash", None), options.get("trust", False))


def loaders(spec: InputSpec) -> dict[str, Callable[[Source], Any]]:
    load_processor = partial(hub.load_processor, audio="audio" in spec.modalities)
    return {"tokenizer": hub.load_tokenizer, "processor": load_processor}
