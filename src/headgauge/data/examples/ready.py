"""Builds examples from inputs that are tokenised already. Their padding is taken off."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from headgauge.batch import MAIN, Example, Inputs, InputSpec
from headgauge.data.dataset import Examples
from headgauge.data.options import DataOptions
from headgauge.data.sources.batches import MASK_PREFIX, check_token_ids
from headgauge.data.tables.rows import Row
from headgauge.data.tables.typed import TypedTable, count_notes
from headgauge.errors import HeadgaugeError

SPAN_ENDS = ("start_positions", "end_positions")
_SEQUENCES = ("input_ids", "token_type_ids", "features")  # The inputs that attention_mask pads.
_DECODER_SEQUENCES = {"decoder_input_ids", "labels"}  # And what decoder_attention_mask pads.
# These follow from the order of the tokens, once the padding is off.
_PADDING_KEYS = ("attention_mask", "decoder_attention_mask", "position_ids")


@dataclass(frozen=True, kw_only=True, eq=False)
class ReadyInputs:
    """Holds the tensors of one example, without padding and sorted by their use."""

    inputs: Inputs
    masks: dict[str, Tensor]  # The user's own choice of what is scored.
    labels: Tensor | None  # As transformers takes them: a causal model's are not shifted yet.
    targets: Tensor | None  # Tokens that are shifted already.
    n_left_padding: int | None  # It is None where there was no attention mask.
    number: int  # The example's place in the data. It seeds whatever is random.

    @property
    def n_positions(self) -> int:
        """Returns the number of tokens or, in an example without any, the length of its input."""
        if "input_ids" in self.inputs:
            return len(self.inputs["input_ids"])
        sequences = [tensor for key, tensor in self.inputs.items() if key not in SPAN_ENDS]
        return len(sequences[0])


def ready_examples(
    to_example: Callable[[ReadyInputs], Example],
    table: TypedTable,
    spec: InputSpec,
    _options: DataOptions,
) -> Examples:
    """Returns an example for each row. `to_example` knows what the task's labels mean."""
    examples = []
    for row in table.rows:
        ready = _unpacked(row, spec)
        examples.append(_with_masks(to_example(ready), ready.masks))
    keys = {(*example.inputs, *example.masks, example.targets is None) for example in examples}
    if len(keys) > 1:
        raise HeadgaugeError(
            f"The examples in {table.source} do not all have the same keys; give each the same "
            "inputs, labels and masks."
        )
    return Examples.of(examples, table.source, *count_notes(table.row_counts))


def _unpacked(row: Row, spec: InputSpec) -> ReadyInputs:
    tensors = {key: tensor for key, tensor in row.tensors.items() if key not in _PADDING_KEYS}
    if row.target is not None:
        tensors["labels"] = row.target
    attention_mask = row.tensors.get("attention_mask")
    n_left_padding = None
    if attention_mask is not None:
        n_left_padding = int(attention_mask.long().argmax()) if attention_mask.numel() else 0
        tensors = _without_padding(tensors, attention_mask.bool(), spec)

    if (is_real := row.tensors.get("decoder_attention_mask")) is not None:
        for key in _DECODER_SEQUENCES & tensors.keys():
            if tensors[key].shape == is_real.shape:
                tensors[key] = tensors[key][is_real.bool()]

    labels = tensors.pop("labels", None)
    targets = tensors.pop("targets", None)
    inputs = {}
    masks = {}
    for key, tensor in tensors.items():
        if key.startswith(MASK_PREFIX):
            masks[key.removeprefix(MASK_PREFIX)] = tensor.bool()
        elif key.endswith("input_ids"):
            check_token_ids(tensor)
            inputs[key] = tensor.long()
        else:
            inputs[key] = tensor
    return ReadyInputs(
        inputs=inputs,
        masks=masks,
        labels=labels,
        targets=targets,
        n_left_padding=n_left_padding,
        number=row.number,
    )


def _without_padding(
    tensors: Mapping[str, Tensor], is_real: Tensor, spec: InputSpec
) -> dict[str, Tensor]:
    # Labels and masks are padded like the input only where its own positions are scored.
    all_follow_input = spec.task.scores_positions and not spec.task.has_decoder
    unpadded = {}
    for key, tensor in tensors.items():
        is_padded = (all_follow_input or key in _SEQUENCES) and tensor.shape[:1] == is_real.shape
        unpadded[key] = tensor[is_real] if is_padded else tensor
    return unpadded


def _with_masks(example: Example, masks: Mapping[str, Tensor]) -> Example:
    """Puts the user's masks in place of the default one, within what can be scored."""
    if not masks:
        return example
    scorable = example.masks[MAIN]
    for name, mask in masks.items():
        if mask.shape != scorable.shape:
            raise HeadgaugeError(
                f"The mask {name!r} has the shape {list(mask.shape)} for one example, and "
                f"{list(scorable.shape)} is needed."
            )
    return replace(example, masks={name: mask & scorable for name, mask in masks.items()})
