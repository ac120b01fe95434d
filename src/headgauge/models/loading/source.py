"""Fetches the files of a model from a folder or the hub, and explains why that failed."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from headgauge.errors import HeadgaugeError, first_line, raise_if_out_of_memory
from headgauge.spelling import option

ADAPTER_CONFIG = "adapter_config.json"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Source:
    """Names a folder, or a hub repository at one revision.

    A model that was loaded with an adapter holds the `Source` of its base. Pickles of such models
    name this class and its fields, so it never moves.
    """

    name: str
    revision: str | None = None
    trust: bool = False  # Whether code among its files may run.

    @staticmethod
    def pinned(name: str, revision: str | None = None, *, trust: bool = False) -> "Source":
        """Returns the source with a commit as its revision, so that all files are of one model."""
        from transformers.utils import cached_file
        from transformers.utils.hub import extract_commit_hash

        if Path(name).is_file():
            raise HeadgaugeError(
                f"{name} is a file; name the model, and give its weights as {option('ckpt')}."
            )
        source = Source(name, revision, trust)
        if source.is_folder:
            refuse_revision(revision, f"{name} is a folder")
        with explained(name, revision):
            config_file = source.file(ADAPTER_CONFIG) or cached_file(
                name, "config.json", revision=revision
            )
        if not config_file:
            kind = "folder" if source.is_folder else "repository"
            raise HeadgaugeError(f"The {kind} {name} has no config.json, so it holds no model.")
        commit = None if source.is_folder else extract_commit_hash(config_file, None)
        return replace(source, revision=commit or revision)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.name)  # noqa: PTH112 (a name may be too long for a path)

    def from_anywhere(self) -> "Source":
        """Returns the source under a name that holds after a change of the working folder."""
        return replace(self, name=str(Path(self.name).absolute())) if self.is_folder else self

    @property
    def keywords(self) -> dict[str, Any]:
        """Returns the keywords that `from_pretrained` needs to read from here."""
        return {"revision": self.revision, "trust_remote_code": self.trust}

    def file(self, name: str) -> str | None:
        """Returns the local path of a file, fetched if need be, or None if there is none."""
        from transformers.utils import cached_file

        return cached_file(
            self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )

    def weight_files(
        self, names: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")
    ) -> list[str]:
        """Returns the paths of the first of `names` that is there, whole or in shards."""
        from transformers.utils import cached_file

        for name in names:
            if whole_file := self.file(name):
                return [whole_file]
            if index := self.file(f"{name}.index.json"):
                shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
                return [cached_file(self.name, shard, revision=self.revision) for shard in shards]
        return []


def read_weights(files: list[str], device: str) -> dict[str, torch.Tensor]:
    """Returns the tensors in the files. On the device "meta", only their shapes are read."""
    from transformers.modeling_utils import load_state_dict

    weights = {}
    for file in files:
        weights.update(load_state_dict(file, map_location=device))
    return weights


def refuse_revision(revision: str | None, why: str) -> None:
    """Refuses a revision, if one was given, for a model that `why` says is not on the hub."""
    if revision:
        raise HeadgaugeError(
            f"The revision {revision} cannot be had, since {why}; only a model named on the hub "
            "has revisions."
        )


@contextmanager
def explained(name: str, revision: str | None = None) -> Iterator[None]:
    """Turns a failure to fetch or build a model into one sentence."""
    try:
        yield
    except HeadgaugeError:
        raise
    except Exception as error:  # The libraries below raise every kind, `Exception` itself too.
        raise_if_out_of_memory(error)
        raise HeadgaugeError(f"Cannot load {name}: {_reason(error, revision)}.") from error


def _reason(error: BaseException, revision: str | None) -> str:
    """Returns a clause that says why loading failed and, where that is known, what to do."""
    from huggingface_hub import errors

    chain = []  # transformers wraps the hub's errors in its own.
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__

    def caused_by(*error_types: type) -> bool:
        return any(isinstance(link, error_types) for link in chain)

    responses = [link.response for link in chain if isinstance(link, errors.HfHubHTTPError)]
    status = responses[0].status_code if responses else None
    if "trust_remote_code" in str(error):
        return f"it brings its own code, which runs only with {option('trust', True)}"
    if caused_by(errors.GatedRepoError):
        return f"it is gated; ask for access on its page on the hub, and {_LOG_IN}"
    if caused_by(errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision}"
    if caused_by(errors.HFValidationError):
        return "there is no such folder, and no such model on the hub"
    if caused_by(errors.RepositoryNotFoundError):
        return f"there is no such folder, and no such model on the hub; if it is private, {_LOG_IN}"
    if status == 401:
        return f"the hub does not accept your token (401); {_LOG_IN} to a valid one"
    if status == 403:
        return f"the hub denies access (403); {_LOG_IN}, with a token that may read this model"
    if status and status != 404:
        return f"the hub answered with error {status}; try again later"
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError):
        what = f"its revision {revision} is not" if revision else "it is not a folder or"
        return f"the model hub cannot be reached, and {what} in the local cache"
    return first_line(error)
