"""Gives a saved folder its tokenizer and processor, in the source's own files where it can."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headgauge.data.limits import cutting_texts_as, limits_of
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.library import is_sentence_transformer
from headgauge.models.attached.model import Attached
from headgauge.models.loading.preprocessing import FILES, loaders
from headgauge.models.loading.source import Source

# Beside `FILES`, these hold settings that would override those of another tokenizer.
_MORE_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_COMPARED = ("special_tokens_map", "chat_template", "model_max_length", "padding_side")


def write_preprocessors(
    model: Attached, folder: Path, originals: Mapping[str, Path]
) -> dict[str, Path]:
    """Writes those that differ from the source's, and returns the `originals` that still hold."""
    spec = model.spec
    stale: set[str] = set()
    for kind, load in loaders(spec).items():
        preprocessor = getattr(spec, kind)
        may_differ = kind in spec.given or is_sentence_transformer(model.module)
        if not hasattr(preprocessor, "save_pretrained") or (originals and not may_differ):
            continue
        original = _original(preprocessor, load, originals, FILES[kind])
        if original is not None and _settings(original) == _settings(preprocessor):
            for name in _files_of(kind):  # sentence-transformers has written its own.
                (folder / name).unlink(missing_ok=True)
            continue
        stale.update(_files_of(kind))
        if kind == "tokenizer" and original is not None:
            is_extended = original.get_vocab().items() <= preprocessor.get_vocab().items()
            stale.update(() if is_extended else original.vocab_files_names.values())
        with cutting_texts_as(preprocessor, spec.given.get(kind, limits_of(original))):
            preprocessor.save_pretrained(folder)
    return {name: path for name, path in originals.items() if name not in stale}


def _files_of(kind: str) -> tuple[str, ...]:
    return (*FILES[kind], *_MORE_SETTINGS) if kind == "tokenizer" else FILES[kind][:1]


def _original(
    preprocessor: Any, load: Any, originals: Mapping[str, Path], names: tuple[str, ...]
) -> Any:
    """Returns the source's own preprocessor of the same kind, or None if it has none."""
    path = next((originals[name] for name in (*names, "config.json") if name in originals), None)
    runs_own_code = type(preprocessor).__module__.startswith("transformers_modules.")
    try:
        return load(Source(str(path.parent), trust=runs_own_code)) if path else None
    except HeadgaugeError:
        return None


def _settings(preprocessor: Any) -> list[Any]:
    """Returns all that decides what a preprocessor does, apart from its last call's arguments."""
    if not hasattr(preprocessor, "get_vocab"):
        return [preprocessor.to_json_string()]
    backend = getattr(preprocessor, "backend_tokenizer", None)
    steps = json.loads(backend.to_str()) | {"truncation": 0, "padding": 0} if backend else None
    return [steps or preprocessor.get_vocab(), *(getattr(preprocessor, key) for key in _COMPARED)]
