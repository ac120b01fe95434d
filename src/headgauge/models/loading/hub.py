"""Loads models, tokenizers and processors of the transformers library."""

import importlib.util
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.errors import HeadgaugeError
from headgauge.models.hooking.tying import state_untied_embeddings
from headgauge.models.loading.checkpoint import check_fit
from headgauge.models.loading.source import Source, explained, read_weights
from headgauge.models.loading.task_head import model_class, names_of
from headgauge.models.surgery.pruned import stored_config
from headgauge.progress import say
from headgauge.spelling import option

# These keywords of `from_pretrained` are no settings of a model. In their place we take an option
# or an environment variable, or the user picks the files.
_OPTION_FOR = {
    "revision": "revision",
    "code_revision": "revision",
    "trust_remote_code": "trust",
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "device_map": "device_map",
}
_VARIABLE_FOR = {
    "token": "HF_TOKEN",
    "use_auth_token": "HF_TOKEN",
    "cache_dir": "HF_HUB_CACHE",
    "local_files_only": "HF_HUB_OFFLINE",
    "proxies": "HTTPS_PROXY",
}
_FILE_KEYWORDS = ("subfolder", "variant", "gguf_file", "force_download", "use_safetensors")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model")


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yields the transformers module with its reports silenced. We check what matters in them."""
    import transformers

    logging = transformers.utils.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    old_hook = logging.set_tqdm_hook(_disabled_bar)
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(old_hook)


def _disabled_bar(make_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return make_bar(*args, **kwargs | {"disable": True})


def check_arguments(arguments: Mapping[str, Any] | None) -> None:
    """Refuses `model_args` that say how to load a model, and not what its config is."""
    for key in arguments or {}:
        if key in _OPTION_FOR:
            instead = f"use {option(_OPTION_FOR[key])}"
        elif key in _VARIABLE_FOR:
            instead = f"set the environment variable {_VARIABLE_FOR[key]}"
        elif key in _FILE_KEYWORDS:
            instead = "download the files that you mean, and name their folder"
        else:
            continue
        raise HeadgaugeError(
            f"{key} says how a model is loaded, and {option('model_args')} sets only its config; "
            f"{instead}."
        )


def load_config(source: Source, arguments: Mapping[str, Any] | None = None) -> Any:
    """Returns the model's config, pruned or not, with the settings in `arguments` changed."""
    name = source.name
    arguments = arguments or {}
    with quiet_transformers() as transformers, explained(name, source.revision):
        raw, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=source.revision)
        if config_class := stored_config(name, raw):
            config, unused = config_class.from_dict(raw, return_unused_kwargs=True, **arguments)
        else:
            config, unused = transformers.AutoConfig.from_pretrained(
                name, return_unused_kwargs=True, **source.keywords, **arguments
            )
    if unknown := [key for key in arguments if key in unused]:
        raise HeadgaugeError(f"{name} has no setting {unknown[0]!r} for {option('model_args')}.")
    return config


def load_pretrained(
    source: Source,
    config: Any,
    *,
    dtype: torch.dtype | str,
    state: dict[str, Tensor] | None = None,
    device_map: str | None = None,
    adapted: Collection[str] = (),
) -> nn.Module:
    """Loads the model, and refuses it if any weight that it needs would be left random.

    `state`, if given, stands in for the checkpoint's weights. `adapted` names weights that an
    adapter will bring, for the class that `config` states.
    """
    name = source.name
    stored_dtype = config.dtype  # Loading overwrites it.
    with quiet_transformers(), explained(name, source.revision):
        keys = read_weights(source.weight_files(), "meta") if state is None else state
        model, report = model_class(source, config, () if adapted else keys).from_pretrained(
            name if state is None else None,
            config=config,
            state_dict=state,
            dtype=dtype,
            device_map=device_map,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they can be named below.
            **source.keywords,
        )
    not_stored = [key for key in report["missing_keys"] if key not in adapted]
    missing = [key for key in not_stored if "pooler." not in key]  # Many checkpoints have none.
    has_head = model.base_model is not model
    base_is_whole = not any(key.startswith(f"{model.base_model_prefix}.") for key in missing)
    if state is None and not adapted and has_head and not_stored and base_is_whole:
        say(f"{name} has no weights for its task head, so its embedding is scored instead.")
        model = model.base_model
        missing = []
    check_fit(
        name if state is None else "The checkpoint",
        missing=missing,
        unexpected=() if state is None or adapted else report["unexpected_keys"],
        mismatched=[entry for entry in report["mismatched_keys"] if entry[0] not in adapted],
    )
    if state is not None and model.can_generate():  # transformers was given no folder to read.
        model.generation_config = load_generation_config(source, type(model.generation_config))
    if state is not None and not config.is_encoder_decoder:  # T5 scales its logits by that key.
        state_untied_embeddings(model)
    floats = {key: tensor for key, tensor in keys.items() if tensor.is_floating_point()}
    if state is not None or not stored_dtype:
        stored_dtype = max(floats.values(), key=Tensor.numel).dtype if floats else None
    names = names_of(model, floats)
    vars(model)["headgauge_source"] = {
        "dtype": stored_dtype,
        "dtypes": {name: floats[key].dtype for key, name in names.items()},
        "weights": source.from_anywhere() if state is None else None,
        # Those in numbered layers are converted on loading, or might not fit the cut.
        "unloaded": [key for key in floats if key not in names and not re.search(r"\.\d+\.", key)],
    }
    name_after(model, source)
    return model


def load_generation_config(source: Source, config_class: Any) -> Any:
    """Returns the source's settings for generation. Older folders hold them in config.json."""
    with quiet_transformers(), explained(source.name, source.revision):
        if source.file("generation_config.json"):
            return config_class.from_pretrained(source.name, revision=source.revision)
        return config_class.from_model_config(_raw_config(source))


def _raw_config(source: Source) -> dict[str, Any]:
    path = source.file("config.json")
    return json.loads(Path(path).read_bytes()) if path else {}


def _preprocessor_keywords(source: Source) -> dict[str, Any]:
    """Returns the keywords with which an Auto class finds the preprocessor of the source's family.

    By itself, it reads the config of a pruned folder only by running the folder's code.
    """
    is_pruned = stored_config(source.name, _raw_config(source))
    return source.keywords | ({"config": load_config(source)} if is_pruned else {})


def name_after(model: Any, source: Source) -> None:
    """Notes on the model where its other files are, under the names that transformers uses."""
    model.name_or_path = model.config.name_or_path = source.from_anywhere().name
    model.config._commit_hash = source.revision


def load_tokenizer(source: Source) -> Any:
    what = f"a tokenizer from {source.name}"
    with quiet_transformers() as transformers, explained(what, source.revision):
        if not source.file("tokenizer.json") and any(map(source.file, _SENTENCEPIECE_FILES)):
            with _needing("sentencepiece", source):
                return _tokenizer(transformers, source)
        return _tokenizer(transformers, source)


def _tokenizer(transformers: Any, source: Source) -> Any:
    keywords = _preprocessor_keywords(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, **keywords)
    # A folder without tokenizer files yields one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise HeadgaugeError(f"{source.name} holds no tokenizer.")
    return tokenizer


@contextmanager
def _needing(package: str, source: Source) -> Iterator[None]:
    """Blames a tokenizer's failure on `package`, if that is not installed.

    Without it, transformers tries other formats, and reports only the failure of the last.
    """
    try:
        yield
    except (HeadgaugeError, ImportError, ValueError) as error:
        if importlib.util.find_spec(package) or "trust_remote_code" in str(error):
            raise
        raise HeadgaugeError(
            f"The tokenizer of {source.name} needs {package}; run `pip install {package} protobuf`."
        ) from error


def load_processor(source: Source, *, audio: bool) -> Any:
    """Returns the image processor, or with `audio` the feature extractor."""
    what = f"a processor from {source.name}"
    with quiet_transformers() as transformers, explained(what, source.revision):
        # The top-level name demands torchvision in transformers 5.17, though Pillow is enough.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        auto = transformers.AutoFeatureExtractor if audio else AutoImageProcessor
        return auto.from_pretrained(source.name, **_preprocessor_keywords(source))
