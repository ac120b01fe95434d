"""Runs a model of sentence-transformers as its `encode` does, by that library's own calls."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headgauge import tasks
from headgauge.batch import Inputs
from headgauge.models.attached.library import cache_switch, placed, placement
from headgauge.models.attached.readout import Readout
from headgauge.models.hooking.patching import swapped

PROMPT_LENGTH = "prompt_length"  # The input that tells a pooling how many tokens to leave out.
_INPUTS_BY_TOKEN = ("input_ids", "token_type_ids")


@dataclass(frozen=True, eq=False)
class TextPreparer:
    """Makes the inputs of one text, with the embedder's default prompt, template and casing."""

    embedder: Any
    tokenizer: Any = None  # The user's, in place of the embedder's own.

    @property
    def prompt(self) -> str | None:
        return self.embedder.prompts.get(self.embedder.default_prompt_name)

    @property
    def leaves_prompt_out(self) -> bool:
        """Says whether the pooling passes over the tokens of the default prompt."""
        modules = self.embedder.modules()
        return bool(self.prompt) and not all(getattr(m, "include_prompt", True) for m in modules)

    def __call__(self, text: str, max_length: int) -> Inputs:
        features = self.features(text, processing_kwargs={"text": {"max_length": max_length}})
        is_real = features.get("attention_mask", torch.ones_like(features["input_ids"])).bool()
        inputs = {key: features[key][is_real] for key in _INPUTS_BY_TOKEN if key in features}
        if self.leaves_prompt_out and PROMPT_LENGTH in features:
            inputs[PROMPT_LENGTH] = torch.tensor(features[PROMPT_LENGTH])
        return inputs

    def features(self, text: str, **options: Any) -> dict[str, Any]:
        """Returns all that the library makes of `text`, as a batch of one."""
        prompt = self.prompt
        with ExitStack() as stack:
            if self.tokenizer is not None:
                first = self.embedder[0]
                stack.enter_context(swapped(vars(first), "processor", self.tokenizer))
                # The library has built that setting into its own tokenizer.
                if getattr(first, "do_lower_case", False):
                    text, prompt = text.lower(), prompt and prompt.lower()
            return self.embedder.preprocess([text], prompt=prompt, **options)


def sentence_readout(embedder: Any) -> Readout:
    """Returns the readout of a `SentenceTransformer`."""
    transformer = embedder.transformers_model or embedder
    prepare_text = TextPreparer(embedder)
    # These say what kind of input the tokens are, such as the messages of a chat.
    options = {key: x for key, x in prepare_text.features("a").items() if isinstance(x, str)}
    if embedder.transformers_model:
        options |= cache_switch(transformer)
    is_borrowed = all(module is not transformer for module in embedder.modules())

    def embed(inputs: Inputs) -> Tensor:
        if is_borrowed:
            _move_to(embedder, *placement(transformer))
        features = placed(transformer, inputs)
        features.setdefault("attention_mask", torch.ones_like(features["input_ids"]))
        return embedder(features | options)["sentence_embedding"][:, : embedder.truncate_dim]

    later_modules = [type(module).__name__ for module in embedder][1:]
    return Readout(
        embed,
        tasks.EMBED,
        f"sentence-transformers embeds texts with it, by {' and '.join(later_modules) or 'itself'}",
        max_length=_max_length(embedder),
        tokenizer=embedder.tokenizer,
        prepare_text=prepare_text,
    )


def _move_to(embedder: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Makes the modules after a borrowed transformer follow it, since it may be moved or cast."""
    weight = next(embedder.parameters(), None)
    if weight is not None and (weight.device, weight.dtype) != (device, dtype):
        with torch.inference_mode(False):
            embedder.to(device, dtype)


def _max_length(embedder: Any) -> int | None:
    """Returns the number of tokens at which `encode` cuts a text."""
    settings = getattr(embedder[0], "processing_kwargs", {})
    return settings.get("text", {}).get("max_length") or embedder.max_seq_length
