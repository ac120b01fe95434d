from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import transformers

from headgauge.batch import InputSpec
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.tasks import TASKS


@pytest.fixture(scope="session")
def pieces():
    """BERT's kind of tokenizer. Words outside its few are spelled letter by letter."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    words = ["the", "cat", "sat", "who", "left", "in", "good", "bad", ".", "?", ","]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = [*special, *words, *letters, *(f"##{letter}" for letter in letters)]
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})


@pytest.fixture(scope="session")
def merges():
    """GPT-2's kind of tokenizer, in which a space belongs to the token after it."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(["the cat sat in the year 13 53\n53"] * 9, 300, show_progress=False)
    whole = tokenizers.Tokenizer.from_str(inner.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, bos_token="<s>")


@pytest.fixture(scope="session")
def read_as(pieces, merges):
    """Read data for a model that does `task`. With `content`, `data` is a file to write first."""

    def read(task, data, content=None, classes=None, model=None, **options):
        if content is not None:
            Path(data).write_bytes(content if isinstance(content, bytes) else content.encode())
        names = None if classes is None or isinstance(classes, int) else tuple(classes)
        spec = InputSpec(
            task=TASKS[task],
            modalities=("text",),
            max_length=64,
            n_classes=len(names) if names else classes,
            class_names=names,
            decoder_start=0,
            takes_segments=task != "causal",
            tokenizer=merges if task == "causal" else pieces,
        )
        return read_data(data, replace(spec, **model or {}), DataOptions(**options))

    return read
