"""Model scripts: one Python file with a model, its loaders and its settings.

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
from headgauge.data.dataset import DataOptions, Dataset
from headgauge.errors import HeadgaugeError, some
from headgauge.heads import Head
from headgauge.models.architecture import Architecture
from headgauge.models.attached.capabilities import Capability, Origin
from headgauge.models.attached.model import Attached
from headgauge.models.layout.attach import check_finite
from headgauge.models.layout.locate import locate
from headgauge.models.loading.checkpoint import fill, read_checkpoint
from headgauge.models.loading.load import import_file, users_code
from headgauge.spelling import option

_PLAIN_BATCHES, _PROBE_BATCHES = 8, 6
_FIRST_SPECIAL_TOKEN = 50257
_IN_FILE = ("DeltaLM", "device", "amp_ctx", "MICRO_BATCH", "SEQ_LEN")
_ON_MODEL = ("L", "H", "d", "atts", "intervene")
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
            f"{what} lacks {some(missing, 12)}, which a model script needs; for any other model, "
            "name its factory as FILE.py:NAME."
        )


@dataclass(frozen=True)
class Script:
    path: Path
    file: ModuleType

    def markers(self) -> dict[str, int]:
        _require(self.file, ("PROBES", "_PROBE_TOK"), str(self.path))
        with users_code(f"_PROBE_TOK in {self.path}"):
            return {str(name): int(self.file._PROBE_TOK[name]) for name in self.file.PROBES}

    def plain_data(self, spec: InputSpec, options: DataOptions) -> Dataset:
        pairs = self._examples(options.batches or _PLAIN_BATCHES, probes=False)
        examples = [_example(x, y, {MAIN: x < _FIRST_SPECIAL_TOKEN}) for x, y in pairs]
        sized = bool(options.seq_len or options.batch_size)
        notes = ["The script's own MICRO_BATCH and SEQ_LEN are used."] * sized
        return Dataset.of(examples, spec, "the script's validation data", *notes)

    def probe_data(self, spec: InputSpec, batches: int | None) -> Dataset:
        markers = self.markers()
        pairs = self._examples(batches or _PROBE_BATCHES, probes=True)
        examples = [_example(x, y, {n: x == t for n, t in markers.items()}) for x, y in pairs]
        return Dataset.of(examples, spec, "the script's probe data")

    def _examples(self, batches: int, *, probes: bool) -> list[tuple[Tensor, Tensor]]:
        file, size = self.file, (self.file.MICRO_BATCH, self.file.SEQ_LEN)
        smoke = getattr(file, "SMOKE", False)
        needed = ["SyntheticLoader"] if smoke else ["ShardLoader", "DATA_DIR", "SEED"]
        _require(file, needed, str(self.path))
        with users_code(f"The loader of {self.path}"):
            if smoke:
                loader = file.SyntheticLoader(*size, 3 if probes else 2)
            elif probes:
                seed = file.SEED + 999
                loader = file.ShardLoader(file.DATA_DIR, "val", *size, insert_p=0.05, seed=seed)
            else:
                loader = file.ShardLoader(file.DATA_DIR, "val", *size, insert_p=0.0)
            loader.reset()
            pairs: list[tuple[Tensor, Tensor]] = []
            for _ in range(batches):  # Copied, as a loader may reuse its buffers.
                x, y = (t.to("cpu", torch.long, copy=True) for t in loader.next_batch(file.device))
                pairs += zip(x, y, strict=True)
        return pairs


def _example(x: Tensor, y: Tensor, masks: dict[str, Tensor]) -> Example:
    masks = {name: mask & (y >= 0) for name, mask in masks.items()}
    return Example(inputs={"input_ids": x}, targets=y.clamp_min(0), masks=masks)


def build(
    path: Path, ckpt: Path | None, *, ckpt_key: str | None, arguments: Any, trust: bool
) -> tuple[Script, nn.Module, int | None]:
    """The script, its model, and the training step of the checkpoint."""
    state, step = read_checkpoint(ckpt, key=ckpt_key, trust=trust) if ckpt else (None, None)
    file = import_file(path)
    _require(file, _IN_FILE, str(path))
    with users_code(f"DeltaLM() in {path}"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = file.DeltaLM(**arguments or {}).to(file.device).eval()
    _require(model, _ON_MODEL, f"The model of {path}")
    if ckpt and state is not None:
        fill(model, state, ckpt)
    return Script(path, file), model, step


def attach_script(script: Script, model: Any, step: int | None, *, trained: bool) -> Attached:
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
