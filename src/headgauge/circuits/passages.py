"""One head on one example, seen closely: what it looks at, and what it makes more likely."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from headgauge.data.showing import class_name, label_name, spelled, text_of
from headgauge.engine.engine import Engine
from headgauge.engine.observing.heads import attention_calls
from headgauge.engine.running.run import Run
from headgauge.engine.scoring.outputs import Output
from headgauge.errors import Unsupported
from headgauge.heads import Head
from headgauge.models.attached.patterns import read_pattern
from headgauge.results.circuits import Passage, PromptPattern
from headgauge.tasks import Targets

_TOKENS_BEFORE, _AROUND_SOURCE, _N_PROMOTED, _PICTURE_SIZE = 32, 4, 3, 160
_LEAST_SHARE = 0.1  # Of the largest gain in probability; smaller gains are not named.


def damages(run: Run, output: Output) -> Float[Tensor, " scored"]:
    """Of each scored prediction, signed so that worse is positive."""
    metric = run.scorer.metrics[0]
    after, before = (
        metric.values(o, run.intact, run.scorer).cpu().double() for o in (output, run.intact)
    )
    return before - after if metric.info.higher_is_better else after - before


class Closeup:
    """`places` count the example's scored predictions, and are those that will be asked for."""

    def __init__(self, engine: Engine, head: Head, example: int, places: Sequence[int]) -> None:
        self.model, self.spec, self.example = engine.model, engine.data.spec, example
        self.site = self.model.sites[head.layer]
        self.row = row = engine.data.batch([example])
        run = engine.runner.on(row)
        output = run.output(engine.replacement.on(run)((head,)))
        self.promoted = {place: self._promoted(run.intact, output, place) for place in places}
        self.scored, own = row.scored[0], damages(run, output)
        stack, inputs = self.site.architecture.stack, row.inputs
        # The sequence in which predictions are made, and the one that the head looks at.
        self.ids = inputs.get("decoder_input_ids", inputs.get("input_ids", torch.empty(1, 0)))[0]
        looked_at = inputs.get("decoder_input_ids" if stack == "dec" else "input_ids")
        self.is_picture = "pixel_values" in inputs and stack not in ("text", "dec")
        self.keys = torch.empty(0) if looked_at is None or self.is_picture else looked_at[0]
        self.ids, self.keys = (ids.flatten() for ids in (self.ids, self.keys))
        self.damages = None
        if self.scored.ndim:
            self.damages = (
                torch.full(self.scored.shape, torch.nan).double().masked_scatter(self.scored, own)
            )
        self.in_one_sequence = stack not in ("enc", "cross") or "decoder_input_ids" not in inputs
        self.pattern: Tensor | None = None
        self.weights = torch.ones(())
        with suppress(Unsupported):
            self._look(run, head)

    def _look(self, run: Run, head: Head) -> None:
        """A position that gets much attention may only give the head its usual output, as the first
        often does. So each is weighed by how far it moves what the head writes from its mean."""
        self.model.require("patterns")
        site, unit = self.site, self.site.heads.index(head.number)
        call = attention_calls(run, [head.layer])[head.layer]
        self.pattern = read_pattern(site, call, n_rows=1)[0, unit].cpu()
        values: list[Tensor] = []
        with site.tap("v").showing(values.append, 1):
            site.attention(*call.args, **call.kwargs)
        own, w_o = values[0][0, :, site.kv_head_of[unit]], self.model.weights(head.layer).W_O
        if len(own) == self.pattern.shape[1]:
            own = own - self.pattern.mean(0).to(own) @ own
            self.weights = (
                (own if w_o is None else own @ w_o[unit].to(own)).norm(dim=1).float().cpu()
            )

    def _promoted(self, intact: Output, output: Output, place: int) -> tuple[str, ...]:
        spec = self.spec
        if spec.task.targets not in (Targets.TOKENS, Targets.CLASS, Targets.TAGS):
            return ()
        with_it, without = (
            o.dense(slice(place, place + 1))[0].softmax(0) for o in (intact, output)
        )
        gains, best = (with_it - without).cpu().topk(min(_N_PROMOTED, len(with_it)))
        chosen = best[gains > _LEAST_SHARE * gains[0].clamp_min(0)].tolist()
        if spec.task.predicts_tokens:
            return spelled(spec.tokenizer, chosen)
        return tuple(class_name(number, spec) for number in chosen)

    def passage(self, place: int, delta: float) -> Passage:
        position, pattern, attention, source = self._position(place), self.pattern, None, None
        if pattern is not None:
            # An encoder's head acts at no position of the decoder's, so all its rows count.
            acts_there = self.in_one_sequence or self.site.architecture.stack == "cross"
            attention = pattern[position] if acts_there else pattern.mean(0)
            source = int((attention * self.weights).argmax())
        start, stop, shown = 0, None, self.ids
        if self.scored.ndim and (self.spec.task.causal or self.spec.task.has_decoder):
            earliest = position if source is None or not self.in_one_sequence else source
            first = max(min(position - _TOKENS_BEFORE, earliest - _AROUND_SOURCE), 0)
            shown = self.ids[first : position + 1]
            start, stop = (first, position + 1) if self.in_one_sequence else (0, None)
        colours = self.damages if self.in_one_sequence else None
        return Passage(
            example=self.example,
            position=position,
            delta=delta,
            context=text_of(shown.tolist(), self.spec),
            target=self._target(position),
            source=source,
            promotes=self.promoted[place],
            start=start,
            tokens=spelled(self.spec.tokenizer, self.keys[start:stop]),
            attention=_rounded(None if attention is None else attention[start:stop]),
            damages=_rounded(None if colours is None else colours[start:stop]),
            picture=_thumbnail(self.row.inputs["pixel_values"][0]) if self.is_picture else None,
        )

    def whole(self) -> PromptPattern:
        in_encoder = not self.in_one_sequence and self.site.architecture.stack == "enc"
        return PromptPattern(
            rows=spelled(self.spec.tokenizer, self.keys if in_encoder else self.ids),
            columns=spelled(self.spec.tokenizer, self.keys),
            pattern=_rounded(self.pattern),
            damages=None if in_encoder else _rounded(self.damages),
        )

    def _position(self, place: int) -> int:
        """One output for a whole example is read at its first position, or if causal its last."""
        if self.scored.ndim:
            return int(self.scored.nonzero()[place])
        causal = self.pattern is not None and not self.pattern.triu(1).any()
        return len(self.pattern) - 1 if self.pattern is not None and causal else 0

    def _target(self, position: int) -> str:
        if self.row.targets is None:
            return ""
        target = self.row.targets[0, position] if self.scored.ndim else self.row.targets[0]
        if self.spec.task.targets is Targets.SPAN:
            return text_of(self.ids[target[0] : target[1] + 1].tolist(), self.spec)
        if self.spec.task.predicts_tokens:
            return spelled(self.spec.tokenizer, [target])[0]
        return label_name(target, self.spec)


def _rounded(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else values.double().numpy().round(6)


def _thumbnail(pixels: Float[Tensor, "channel height width"]) -> str:
    """As the model sees it, with each channel stretched back to the full range."""
    pixels = pixels.float() if len(pixels) == 3 else pixels.float().mean(0).expand(3, -1, -1)
    pixels = pixels - pixels.amin((1, 2), keepdim=True)
    levels = 255 * pixels / pixels.amax((1, 2), keepdim=True).clamp_min(1e-12)
    picture, file = Image.fromarray(levels.permute(1, 2, 0).byte().numpy()), io.BytesIO()
    picture.thumbnail((_PICTURE_SIZE, _PICTURE_SIZE))
    picture.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
