"""One example as the model sees it, with what is scored between ⟦ and ⟧."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from headgauge.batch import Example, InputSpec
from headgauge.errors import some
from headgauge.tasks import Targets

_ENDS = 110  # Characters kept at each end of a long stretch.
_MOST_STRETCHES = 48


def show(example: Example, spec: InputSpec) -> str:
    inputs, targets = example.inputs, example.targets
    scored = torch.stack(list(example.masks.values())).any(0)
    ids = inputs.get("input_ids")
    ids = ids if ids is not None and ids.ndim == 1 else None
    shown = [
        f"{key} of shape {list(tensor.shape)}"
        for key, tensor in inputs.items()
        if key not in ("token_type_ids", "decoder_input_ids") and tensor is not ids
    ]
    ending = ""
    if ids is not None and scored.shape == ids.shape and not spec.task.has_decoder:
        text, ending = _by_position(ids, scored, targets, spec)
        shown.append(text)
    elif ids is not None and spec.task.targets is Targets.SPAN and targets is not None:
        start, end = targets.tolist()
        positions = torch.arange(len(ids))
        shown.append(_marked(ids, (positions >= start) & (positions <= end), spec))
        ending = "" if end else "no answer"
    else:
        shown += [] if ids is None else [_marked(ids, None, spec)]
        if targets is not None and scored.ndim:
            ending = _marked(targets, scored, spec)
        elif targets is not None:
            ending = f"⟦{label_name(targets, spec)}⟧"
    line = ", ".join(shown) + (f" → {ending}" if ending else "")
    if example.distractors is not None:
        line += f" (against ⟦{text_of(example.distractors[scored].tolist(), spec)}⟧)"
    return line


def _by_position(
    ids: Tensor, scored: Tensor, targets: Tensor | None, spec: InputSpec
) -> tuple[str, str]:
    """The text, and whatever is predicted that it does not show."""
    if targets is None:
        return _marked(ids, scored, spec), ""
    if spec.task.targets is Targets.TAGS:
        return _marked(ids, scored, spec, [class_name(n, spec) for n in targets.tolist()]), ""
    if spec.task.causal and (targets[:-1] == ids[1:])[scored[:-1]].all():
        length = len(ids) + int(scored[-1])
        predicted = torch.cat([scored.new_zeros(1), scored])
        return _marked(torch.cat([ids, targets[-1:]])[:length], predicted[:length], spec), ""
    wanted = (text_of([token], spec).strip() for token in targets[scored].tolist())
    return _marked(ids, scored, spec), some(wanted, 12)


def _marked(ids: Tensor, scored: Tensor | None, spec: InputSpec, tags: Sequence[str] = ()) -> str:
    tokens = ids.tolist()
    flags = [False] * len(tokens) if scored is None else scored.tolist()
    starts = [i for i, on in enumerate(flags) if not i or on != flags[i - 1] or (on and tags)]
    spans: list[tuple[int, int] | None] = [*itertools.pairwise([*starts, len(tokens)])]
    if len(spans) > _MOST_STRETCHES:
        spans[_MOST_STRETCHES // 2 : -_MOST_STRETCHES // 2] = [None]
    whole = text_of(tokens, spec)

    def offset(position: int) -> int:
        # Tokens decoded apart would lose the spaces between them.
        return len(os.path.commonprefix([whole, text_of(tokens[:position], spec)]))

    def stretch(start: int, end: int) -> str:
        text = whole[offset(start) : offset(end)]
        text = f"{text[:_ENDS]} … {text[-_ENDS:]}" if len(text) > 2 * _ENDS + 20 else text
        if not flags[start]:
            return text
        # Whether a space comes with an answer matters to a causal model.
        inside = text if spec.task.causal else text.lstrip(" ")
        return f"{text.removesuffix(inside)}⟦{inside}{f'/{tags[start]}' if tags else ''}⟧"

    return "".join(stretch(*span) if span else " … " for span in spans)


def spelled(tokenizer: Any, ids: Iterable[Any]) -> tuple[str, ...]:
    """Each token as text, with the space before it if it has one. Without a tokenizer, its id."""
    numbers = [int(token) for token in ids]
    if tokenizer is None:
        return tuple(map(str, numbers))
    return tuple(tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in numbers)


def text_of(ids: list[int], spec: InputSpec, *, plain: bool = False) -> str:
    """If `plain`, without special tokens."""
    if spec.tokenizer is None:
        return " ".join(map(str, ids))
    how = {"clean_up_tokenization_spaces": False, "skip_special_tokens": plain}
    return str(spec.tokenizer.decode(ids, **how))


def class_name(number: int, spec: InputSpec) -> str:
    names = spec.class_names or ()
    return names[number] if 0 <= number < len(names) else f"class {number}"


def label_name(target: Tensor, spec: InputSpec) -> str:
    values = target.reshape(-1).tolist()
    if not target.is_floating_point():
        return some(class_name(number, spec) for number in values)
    if spec.task.targets is Targets.YES_OR_NO and len(values) > 1:
        held = [class_name(i, spec) + f" {v:g}" * (v != 1) for i, v in enumerate(values) if v]
        return some(held) or "no class"
    return some(f"{value:g}" for value in values)
