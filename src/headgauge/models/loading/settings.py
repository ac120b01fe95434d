"""Changes in a source's JSON settings only what a new model has changed.

transformers writes settings in its newest spelling, and drops those that it no longer reads. Other
readers of the folder, and its own older versions, would then take their defaults without a word.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch

Settings: TypeAlias = dict[str, Any]
_Reader: TypeAlias = Callable[[Settings], Any]  # Makes the library's object of stored settings.

_KEYS_OF_DTYPE = ("dtype", "torch_dtype")
_NOT_COMPARED = {*_KEYS_OF_DTYPE, "transformers_version", "_name_or_path", "_from_model_config"}
_ABSENT = object()
_MOST_ROUNDS = 3  # A change to one key can move the default of another, which must then be stated.


def respell_config(path: Path, original: Path, config_class: Any, dtype: torch.dtype) -> None:
    """Rewrites the `config.json` at `path` as the `original` one with the changes made in it."""
    written = _read(path)
    stored = _read(original) | {"model_type": written["model_type"]}
    settings = _with_changes(stored, written, config_class.from_dict)
    _state_dtype(settings, str(dtype).removeprefix("torch."))
    if dtype != torch.float32 and settings.keys().isdisjoint(_KEYS_OF_DTYPE) and "dtype" in written:
        settings["dtype"] = written["dtype"]
    _drop_local_names(settings)
    _write(path, settings, original)


def respell_generation_config(
    path: Path, original: Path | None, model_config: Path, config_class: Any
) -> None:
    """Does the same for `generation_config.json`, which an older source holds in its config."""
    written = _read(path)
    if original:
        _write(path, _with_changes(_read(original), written, config_class.from_dict), original)
    elif _as_read(written, config_class.from_dict) == _as_read(
        _read(model_config), config_class.from_model_config
    ):
        path.unlink()


def _with_changes(stored: Settings, written: Settings, read: _Reader) -> Settings:
    """Returns `stored`, changed so that the library makes the same of it as of `written`.

    Where no change does that, as if an old key overrides its new spelling, it returns `written`.
    """
    wanted = _as_read(written, read)
    settings = copy.deepcopy(stored)
    _change(settings, _as_read(stored, read), wanted)
    for _ in range(_MOST_ROUNDS):
        try:
            present = _as_read(settings, read)
        except Exception:  # The library's checks raise kinds of their own.
            break
        if present == wanted:
            return settings
        _change(settings, present, wanted)
    return written


def _as_read(stored: Settings, read: _Reader) -> Settings:
    """Returns every setting that the library makes of `stored`, with the defaults filled in."""
    text = read(copy.deepcopy(stored)).to_json_string(use_diff=False)
    return json.loads(text, object_hook=lambda d: {k: d[k] for k in d if k not in _NOT_COMPARED})


def _change(stored: Settings, old: Settings, new: Settings) -> None:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if before == after:
            continue
        are_nested = isinstance(before, dict) and isinstance(after, dict)
        if are_nested and key == "text_config":  # Older files hold its keys at the top.
            changes = {k: after[k] for k in after if after[k] != before.get(k, _ABSENT)}
            stored |= {k: changes[k] for k in changes if k in stored or key not in stored}
            if key not in stored:
                continue
        if after is _ABSENT:
            stored.pop(key, None)
        elif are_nested and isinstance(stored.get(key), dict):
            _change(stored[key], before, after)
        else:
            stored[key] = copy.deepcopy(after)


def _state_dtype(settings: Settings, name: str) -> None:
    """Puts the dtype in place of the one that the settings state, also in their parts."""
    old_name = next((settings[key] for key in _KEYS_OF_DTYPE if settings.get(key)), None)
    if old_name == name:
        return
    for part in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        part.update({key: name for key in _KEYS_OF_DTYPE if isinstance(part.get(key), str)})


def _drop_local_names(settings: Settings) -> None:
    """Drops the paths that older versions of transformers stored. A name on the hub stays."""
    name = str(settings.get("_name_or_path") or "")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name:
        del settings["_name_or_path"]
    for value in settings.values():
        if isinstance(value, dict):
            _drop_local_names(value)


def _read(path: Path) -> Settings:
    return json.loads(path.read_bytes())


def _write(path: Path, settings: Settings, original: Path) -> None:
    if settings == _read(original):
        path.write_bytes(original.read_bytes())
    else:
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
