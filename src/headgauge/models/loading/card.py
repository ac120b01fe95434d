"""Puts a model card into a saved folder, which says nothing of the machine that it was made on."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from headgauge.files import write_text
from headgauge.models.attached.model import Attached
from headgauge.models.loading.saving import CARD
from headgauge.models.loading.user_code import split_factory
from headgauge.report.card import Censor

# Of the source's card, these stay true of a new model. Its figures do not.
_KEPT_METADATA = ("license", "license_name", "license_link", "language")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s"'(=])(?:[A-Z]:\\|~?/)(?:[^\s"'/\\]+[/\\])+""")


def write_card(
    folder: Path, source: Attached, private: Iterable[Path], card: Callable[[str, Censor], str]
) -> None:
    """Writes a card in place of the source's own, which `folder` may hold.

    `card` gets a name for the source, and the function that takes private paths out of a text.
    """
    code_file, *_ = split_factory(source.name) or [None]
    is_local = code_file or os.path.exists(source.name)  # noqa: PTH110 (it may be no path at all)
    name = f"a local {type(source.module).__name__}" if is_local else source.name
    names = {str(path): "a local file" for path in private}
    if code_file:
        names[str(code_file)] = Path(code_file).name
    elif is_local:
        names[source.name] = "the source"

    def without_paths(text: str) -> str:
        for path in sorted(names, key=len, reverse=True):
            # A name without a dot or a slash may be an ordinary word, unless a colon follows.
            end = r"(?![\w/-])" if re.search(r"\w[./\\]\w", path) else "(?=:)"
            text = re.sub(rf"(?<![\w./-])(\./)?{re.escape(path)}/?{end}", names[path], text)
        return _ABSOLUTE_PATH.sub("", text)

    metadata = _metadata(folder / CARD)
    front_matter = f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n" if metadata else ""
    write_text(folder / CARD, front_matter + card(name, without_paths))


def _metadata(card: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, yaml.YAMLError):  # A card need not exist, or have any.
        stated = metadata_load(card) or {}
        return {key: stated[key] for key in _KEPT_METADATA if key in stated}
    return {}
