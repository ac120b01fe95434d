"""Holds a reader for each kind of target, which decides all that depends on the model's task.

A reader knows which columns its models take, how their labels are read, and how a row becomes an
example. A task with a new kind of target needs a subclass of `TaskReader` and a line in `_READERS`.
"""

from headgauge.batch import InputSpec
from headgauge.data.options import DataOptions
from headgauge.data.readers.base import TaskReader
from headgauge.data.readers.embedding import EmbeddingReader
from headgauge.data.readers.labelled import ClassReader, NumberReader, YesOrNoReader
from headgauge.data.readers.language import EncoderDecoderReader, LanguageReader
from headgauge.data.readers.spans import SpanReader
from headgauge.data.readers.tags import TagReader
from headgauge.tasks import Targets

_READERS: dict[Targets, type[TaskReader]] = {
    Targets.TOKENS: LanguageReader,
    Targets.CLASS: ClassReader,
    Targets.TAGS: TagReader,
    Targets.SPAN: SpanReader,
    Targets.YES_OR_NO: YesOrNoReader,
    Targets.NUMBERS: NumberReader,
    Targets.NONE: EmbeddingReader,
    Targets.UNKNOWN: TaskReader,
}


def reader_for(spec: InputSpec, options: DataOptions) -> TaskReader:
    """Returns the reader for a model's task."""
    if spec.task.has_decoder:  # It predicts tokens, but those of a second text.
        return EncoderDecoderReader(spec, options)
    return _READERS[spec.task.targets](spec, options)
