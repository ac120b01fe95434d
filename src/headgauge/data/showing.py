"""Shows an example as the model sees it, with what is scored between ⟦ and ⟧."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from headgauge.batch import Example, InputSpec
from headgauge.errors import short_list
from headgauge.tasks import Targets

_KEPT_AT_EACH_END = 110  # Characters, of a stretch that is too long to show whole.
_LONGEST_STRETCH = 2 * _KEPT_AT_EACH_END + 20
_MOST_STRETCHES = 48


def show(example: Example, spec: InputSpec) -> str:
    """Returns an example as one line: its inputs and, after an arrow, what they do not show."""
    scored = torch.stack(list(example.masks.values())).any(0)
    ids = example.inputs.get("input_ids")
    if ids is not None and ids.ndim != 1:
        ids = None
    parts = [
        f"{key} of shape {list(tensor.shape)}"
        for key, tensor in example.inputs.items()
        if key not in ("token_type_ids", "decoder_input_ids") and tensor is not ids
    ]
    if ids is None:
        prediction = _targets_apart(example.targets, scored, spec)
    else:
        text, prediction = _text_and_prediction(ids, scored, example.targets, spec)
        parts.append(text)
    line = ", ".join(parts)
    if prediction:
        line += f" → {prediction}"
    if example.other_answers is not None:
        line += f" (or {_listed(example.other_answers.tolist(), spec)})"
    if example.distractors is not None:
        distractors = example.distractors[scored].tolist()
        if example.other_distractors is not None:
            distractors += example.other_distractors.tolist()
        line += f" (against {_listed(distractors, spec)})"
    return line


def _listed(tokens: list[int], spec: InputSpec) -> str:
    return short_list([f"⟦{text_of([token], spec)}⟧" for token in tokens], 3)


def _text_and_prediction(
    ids: Tensor, scored: Tensor, targets: Tensor | None, spec: InputSpec
) -> tuple[str, str]:
    """Returns the marked text, and whatever is predicted that the text does not show."""
    if scored.shape == ids.shape and not spec.task.has_decoder:
        return _scored_by_position(ids, scored, targets, spec)
    if spec.task.targets is Targets.SPAN and targets is not None:
        start, end = targets.tolist()
        positions = torch.arange(len(ids))
        text = _marked(ids, (positions >= start) & (positions <= end), spec)
        return text, "" if end else "no answer"
    return _marked(ids, torch.zeros_like(ids).bool(), spec), _targets_apart(targets, scored, spec)


def _targets_apart(targets: Tensor | None, scored: Tensor, spec: InputSpec) -> str:
    """Shows targets that are no part of the input: a decoder's tokens, or a label."""
    if targets is None:
        return ""
    return _marked(targets, scored, spec) if scored.ndim else f"⟦{label_name(targets, spec)}⟧"


def _scored_by_position(
    ids: Tensor, scored: Tensor, targets: Tensor | None, spec: InputSpec
) -> tuple[str, str]:
    if targets is None:
        return _marked(ids, scored, spec), ""
    if spec.task.targets is Targets.TAGS:
        return _marked(ids, scored, spec, [class_name(tag, spec) for tag in targets.tolist()]), ""
    if spec.task.causal and (targets[:-1] == ids[1:])[scored[:-1]].all():
        # The predicted tokens are marked, not the positions before them. The last of them may lie
        # past the end of the input.
        length = len(ids) + 1 if scored[-1] else len(ids)
        tokens = torch.cat([ids, targets[-1:]])
        is_predicted = torch.cat([scored.new_zeros(1), scored])
        return _marked(tokens[:length], is_predicted[:length], spec), ""
    predicted = [text_of([token], spec).strip() for token in targets[scored].tolist()]
    return _marked(ids, scored, spec), short_list(predicted, 12)


def _marked(ids: Tensor, scored: Tensor, spec: InputSpec, tags: Sequence[str] = ()) -> str:
    """Decodes tokens with each scored stretch in brackets, or each scored token with its tag."""
    tokens = ids.tolist()
    is_scored = scored.tolist()
    whole_text = text_of(tokens, spec)

    def offset(position: int) -> int:
        # Tokens decoded apart would lose the spaces between them.
        return len(os.path.commonprefix([whole_text, text_of(tokens[:position], spec)]))

    def show_stretch(start: int, end: int) -> str:
        text = _shortened(whole_text[offset(start) : offset(end)])
        if not is_scored[start]:
            return text
        # Whether a space comes with an answer matters to a causal model.
        inside = text if spec.task.causal else text.lstrip(" ")
        tag = f"/{tags[start]}" if tags else ""
        return f"{text.removesuffix(inside)}⟦{inside}{tag}⟧"

    def join(stretches: Sequence[tuple[int, int]]) -> str:
        return "".join(show_stretch(start, end) for start, end in stretches)

    stretches = _stretches(is_scored, split_scored=bool(tags))
    if len(stretches) <= _MOST_STRETCHES:
        return join(stretches)
    half = _MOST_STRETCHES // 2
    return f"{join(stretches[:half])} … {join(stretches[-half:])}"


def _stretches(is_scored: Sequence[bool], *, split_scored: bool) -> list[tuple[int, int]]:
    """Returns the start and end of each run of tokens that are all scored, or all not scored."""
    starts = []
    for i, scored in enumerate(is_scored):
        if i == 0 or scored != is_scored[i - 1] or (scored and split_scored):
            starts.append(i)
    return list(itertools.pairwise([*starts, len(is_scored)]))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_STRETCH:
        return text
    return f"{text[:_KEPT_AT_EACH_END]} … {text[-_KEPT_AT_EACH_END:]}"


def spelled(tokenizer: Any, ids: Iterable[Any]) -> tuple[str, ...]:
    """Returns each token as text, with any space before it, or its id if there is no tokenizer."""
    numbers = [int(token) for token in ids]
    if tokenizer is None:
        return tuple(map(str, numbers))
    return tuple(tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in numbers)


def text_of(ids: list[int], spec: InputSpec, *, plain: bool = False) -> str:
    """Decodes tokens, and leaves the special ones out if `plain`."""
    if spec.tokenizer is None:
        return " ".join(map(str, ids))
    text = spec.tokenizer.decode(ids, clean_up_tokenization_spaces=False, skip_special_tokens=plain)
    return str(text)


def class_name(number: int, spec: InputSpec) -> str:
    """Returns the model's name for a class, or "class 3" if it has none."""
    names = spec.class_names or ()
    return names[number] if 0 <= number < len(names) else f"class {number}"


def label_name(target: Tensor, spec: InputSpec) -> str:
    """Returns an example's target in words: its class, the classes that hold, or its numbers."""
    values = target.reshape(-1).tolist()
    if not target.is_floating_point():
        return short_list(class_name(number, spec) for number in values)
    if spec.task.targets is not Targets.YES_OR_NO or len(values) <= 1:
        return short_list(f"{value:g}" for value in values)
    classes = []
    for number, value in enumerate(values):
        if value == 1:
            classes.append(class_name(number, spec))
        elif value != 0:
            classes.append(f"{class_name(number, spec)} {value:g}")
    return short_list(classes) or "no class"
