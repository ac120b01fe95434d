"""Defines the tasks: what a model predicts, how that is scored, and what the scores are called.

Code asks a `Task` for the property that it depends on, and never for its name. A new task is
therefore a new row in the table at the end of this file. If its `Targets` are of a new kind, it
also needs a reader in `data.readers`.
"""

import enum
from dataclasses import dataclass


class Targets(enum.Enum):
    """Says what the labels of a task are, and so what its outputs mean."""

    TOKENS = "a token at each scored position"
    CLASS = "a class for each example"
    TAGS = "a class for each token"
    SPAN = "the start and the end of an answer in the input"
    YES_OR_NO = "a yes or a no for each logit"
    NUMBERS = "a number for each output"
    NONE = "nothing, since the output is an embedding"
    UNKNOWN = "whatever the user's own metric takes them for"


@dataclass(frozen=True, kw_only=True)
class Task:
    """Describes one thing that a model can do. Results store it by its `name`."""

    name: str
    description: str
    targets: Targets
    # The built-in metrics that need labels and those that do not, each with its default first.
    labelled_metrics: tuple[str, ...] = ("logit_diff", "prob_diff", "loss", "accuracy")
    unlabelled_metrics: tuple[str, ...] = ("kl",)
    loss_name: str = "loss"
    causal: bool = False  # An output depends on no later position of the one input sequence.
    hides_tokens: bool = False  # It predicts tokens that are masked in its input.
    has_decoder: bool = False  # It predicts the tokens of a second sequence.

    def __str__(self) -> str:
        return self.name

    @property
    def predicts_tokens(self) -> bool:
        return self.targets is Targets.TOKENS

    @property
    def scores_positions(self) -> bool:
        """Tells whether each position has a target of its own, and not just each example."""
        return self.targets in (Targets.TOKENS, Targets.TAGS)

    @property
    def takes_labels(self) -> bool:
        """Tells whether the targets are labels, for each of which there is a logit or a number."""
        return self.targets in (Targets.CLASS, Targets.TAGS, Targets.YES_OR_NO, Targets.NUMBERS)

    @property
    def is_pooled(self) -> bool:
        """Tells whether the model reduces all positions of an example to one row of output."""
        return self.targets in (Targets.CLASS, Targets.YES_OR_NO, Targets.NUMBERS, Targets.NONE)


CAUSAL = Task(
    name="causal", description="next-token prediction", targets=Targets.TOKENS, causal=True
)
MASKED = Task(
    name="masked", description="filling in masked tokens", targets=Targets.TOKENS, hides_tokens=True
)
SEQ2SEQ = Task(
    name="seq2seq",
    description="sequence-to-sequence prediction",
    targets=Targets.TOKENS,
    has_decoder=True,
)
CLASSIFY = Task(name="classify", description="classification", targets=Targets.CLASS)
TAG = Task(
    name="tag", description="token classification", targets=Targets.TAGS, loss_name="loss per token"
)
SPAN = Task(
    name="span",
    description="extractive question answering",
    targets=Targets.SPAN,
    loss_name="start and end loss",
)
BINARY = Task(  # A reranker, or a classifier with several labels at once.
    name="binary",
    description="a yes or no for each logit",
    targets=Targets.YES_OR_NO,
    unlabelled_metrics=("kl", "squared_error"),
    loss_name="binary cross-entropy",
)
REGRESS = Task(
    name="regress",
    description="regression",
    targets=Targets.NUMBERS,
    labelled_metrics=(),
    unlabelled_metrics=("squared_error",),  # From the labels if there are any.
    loss_name="binary cross-entropy",  # It has a loss only where its one number is a logit.
)
EMBED = Task(
    name="embed",
    description="embedding",
    targets=Targets.NONE,
    labelled_metrics=(),
    unlabelled_metrics=("cosine", "squared_error"),
)
OTHER = Task(
    name="other",
    description="a task for which no loss is known",
    targets=Targets.UNKNOWN,
    labelled_metrics=(),
    unlabelled_metrics=("output_change",),
)

TASKS = {
    task.name: task
    for task in (CAUSAL, MASKED, SEQ2SEQ, CLASSIFY, TAG, SPAN, BINARY, REGRESS, EMBED, OTHER)
}
