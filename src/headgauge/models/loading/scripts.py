"""Reads model scripts: Python files that each hold a model, its data loaders and its settings.

This is the only module that knows the names such a file uses.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from headgauge import tasks
from headgauge.batch import MAIN, Example, Inputs, InputSpec
from headgauge.data.dataset import Dataset
from headgauge.data.options import DataOptions
from headgauge.errors import HeadgaugeError, short_list
from headgauge.heads import Head
from headgauge.models.architecture import Architecture
from headgauge.models.attached.capabilities import Capability, Origin
from headgauge.models.attached.model import Attached
from headgauge.models.layout.attach import check_finite
from headgauge.models.layout.locate import locate
from headgauge.models.loading.checkpoint import read_checkpoint
from headgauge.models.loading.filling import fill_from_trainer
from headgauge.models.loading.steps import stored_step
from headgauge.models.loading.user_code import fixed_seed, import_file, users_code
from headgauge.spelling import option

_N_PLAIN_BATCHES = 8
_N_PROBE_BATCHES = 6
_FIRST_SPECIAL_TOKEN = 50257
_NEEDED_IN_FILE = ("DeltaLM", "device", "amp_ctx", "MICRO_BATCH", "SEQ_LEN")
_NEEDED_ON_MODEL = ("L", "H", "d", "atts", "intervene")
_ONLY_INTERVENE = "A model script offers only `intervene`, which zeroes heads"
_LACKS: dict[Capability, str] = {
    "gauge": "The model has no output projection, so nothing could undo a gauge on its values.",
    "tap": f"{_ONLY_INTERVENE}, so their output cannot be read or replaced.",
    "patterns": f"{_ONLY_INTERVENE}, so attention patterns cannot be read.",
    "cut": f"{_ONLY_INTERVENE}, so it cannot be pruned.",
}


def _require(owner: object, names: Sequence[str], what: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise HeadgaugeError(
            f"{what} lacks {short_list(missing, 12)}, which a model script needs; for any other "
            "model, name its factory as FILE.py:NAME."
        )


@dataclass(frozen=True)
class Script:
    """Holds an imported model script, and reads data with the script's loaders."""

    path: Path
    file: ModuleType

    def markers(self) -> dict[str, int]:
        """Returns, for each of the script's probes, the token that marks where it is scored."""
        _require(self.file, ("PROBES", "_PROBE_TOK"), str(self.path))
        with users_code(f"_PROBE_TOK in {self.path}"):
            return {str(name): int(self.file._PROBE_TOK[name]) for name in self.file.PROBES}

    def plain_data(self, spec: InputSpec, options: DataOptions) -> Dataset:
        """Returns the validation data without probes, scored at every ordinary token."""
        rows = self._read_rows(options.batches or _N_PLAIN_BATCHES, probes=False)
        examples = [
            _example(ids, targets, {MAIN: ids < _FIRST_SPECIAL_TOKEN}) for ids, targets in rows
        ]
        notes = []
        if options.seq_len or options.batch_size:
            notes.append("The script's own MICRO_BATCH and SEQ_LEN are used.")
        return Dataset.of(examples, spec, "the script's validation data", *notes)

    def probe_data(self, spec: InputSpec, batches: int | None) -> Dataset:
        """Returns the validation data with probes put in, and a mask for each probe's marker."""
        markers = self.markers()
        examples = []
        for ids, targets in self._read_rows(batches or _N_PROBE_BATCHES, probes=True):
            masks = {name: ids == marker for name, marker in markers.items()}
            examples.append(_example(ids, targets, masks))
        return Dataset.of(examples, spec, "the script's probe data")

    def _read_rows(self, n_batches: int, *, probes: bool) -> list[tuple[Tensor, Tensor]]:
        """Returns the token ids and the targets of each row in the loader's first batches."""
        rows: list[tuple[Tensor, Tensor]] = []
        with users_code(f"The loader of {self.path}"):
            loader = self._loader(probes=probes)
            loader.reset()
            for _ in range(n_batches):
                batch = loader.next_batch(self.file.device)
                # They are copied, since a loader may reuse its buffers.
                ids, targets = (tensor.to("cpu", torch.long, copy=True) for tensor in batch)
                rows.extend(zip(ids, targets, strict=True))
        return rows

    def _loader(self, *, probes: bool) -> Any:
        file = self.file
        shape = (file.MICRO_BATCH, file.SEQ_LEN)
        if getattr(file, "SMOKE", False):
            _require(file, ["SyntheticLoader"], str(self.path))
            return file.SyntheticLoader(*shape, 3 if probes else 2)
        _require(file, ["ShardLoader", "DATA_DIR", "SEED"], str(self.path))
        if probes:
            seed = file.SEED + 999
            return file.ShardLoader(file.DATA_DIR, "val", *shape, insert_p=0.05, seed=seed)
        return file.ShardLoader(file.DATA_DIR, "val", *shape, insert_p=0.0)


def _example(ids: Tensor, targets: Tensor, masks: dict[str, Tensor]) -> Example:
    """Returns one row as an example, in which a position with a negative target is not scored."""
    masks = {name: mask & (targets >= 0) for name, mask in masks.items()}
    return Example(inputs={"input_ids": ids}, targets=targets.clamp_min(0), masks=masks)


def build(
    path: Path, ckpt: Path | None, *, ckpt_key: str | None, arguments: Any, trust: bool
) -> tuple[Script, nn.Module, int | None]:
    """Returns the script, its model, and the training step of the checkpoint."""
    state, counts = read_checkpoint(ckpt, key=ckpt_key, trust=trust) if ckpt else (None, {})
    file = import_file(path)
    _require(file, _NEEDED_IN_FILE, str(path))
    with users_code(f"DeltaLM() in {path}"), fixed_seed():
        model = file.DeltaLM(**arguments or {}).to(file.device).eval()
    _require(model, _NEEDED_ON_MODEL, f"The model of {path}")
    if ckpt and state is not None:
        fill_from_trainer(model, state, ckpt)
    return Script(path, file), model, stored_step(counts)


def attach_script(script: Script, model: Any, step: int | None, *, trained: bool) -> Attached:
    """Attaches to a script's model, which is only ever run through its `intervene`."""
    check_finite(model)
    for attention in model.atts:
        _require(attention, ["Wv"], f"An entry of atts in {script.path}")
    sites = locate(model, Architecture(blocks="atts", v="Wv", n_heads=int(model.H)))
    if len(sites) != model.L:
        raise HeadgaugeError(f"The model of {script.path} has L = {model.L} and {len(sites)} atts.")

    def intervene(inputs: Inputs, heads: Sequence[Head] = ()) -> Tensor:
        zeroed = [(head.layer + 1, head.number, None) for head in heads]
        with users_code(f"intervene() in {script.path}"):
            return model.intervene(inputs["input_ids"].to(script.file.device), zeroed)

    notes = ["Heads are counted from zero: L0 is layer 1 of the script's `intervene`."]
    if not trained:
        notes.append(
            f"No {option('ckpt')} was given, so the weights are random: the numbers only show "
            "that the code runs."
        )
    example = {"input_ids": torch.zeros(1, script.file.SEQ_LEN, dtype=torch.long)}
    attached = Attached(
        module=model,
        sites=sites,
        spec=InputSpec(task=tasks.CAUSAL, modalities=("text",), takes_padding=False),
        run=intervene,
        example=example,
        name=str(script.path),
        origin=Origin.DECLARED,
        layout="as the script states, and not verified, since only `intervene` may be called",
        step=step,
        random_weights=not trained,
        notes=tuple(notes),
        lacks=dict(_LACKS),
        context=script.file.amp_ctx,
        switch=intervene,
        own_data=script,
        source_digest=hashlib.sha256(script.path.read_bytes()).hexdigest(),
    )
    with attached.evaluating():
        vocab_size = intervene(example).shape[-1]
    return replace(attached, spec=replace(attached.spec, vocab_size=vocab_size))
