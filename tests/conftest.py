import importlib.util
import os
import re
import sys

import pytest
import tiny
import tokenizers
import torch
import transformers

from headgauge import cli
from headgauge.data.text import SAMPLE


def pytest_collection_modifyitems(items):
    lacking = {
        "gpu": not torch.cuda.is_available() and "HEADGAUGE_TEST_DEVICE" not in os.environ,
        "timm": importlib.util.find_spec("timm") is None,
    }
    for item in items:
        for mark in (mark for mark in lacking if lacking[mark] and item.get_closest_marker(mark)):
            item.add_marker(pytest.mark.skip(reason=f"no {mark} here"))


@pytest.fixture(autouse=True)
def _quiet_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]  # They lie in an earlier test's folder.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # Tiny models only lose by more.


@pytest.fixture(autouse=True)
def _without_charts_where_no_page_is_read(request, monkeypatch):
    """A page's charts take longer to draw than a tiny model takes to audit."""
    if request.path.parent.name in ("data", "editing", "engine", "loading", "models", "tasks"):
        monkeypatch.setattr("headgauge.report.figures.svg", lambda *_: "<svg></svg>")


@pytest.fixture(autouse=True)
def _with_brief_timings(monkeypatch):
    """Timing a tiny model, and letting it write, would take longer than pruning it."""
    monkeypatch.setattr("headgauge.pruning.figures.stopwatch._MOST_TURNS", 3)
    monkeypatch.setattr("headgauge.pruning.figures.replies._REPLY_LENGTH", 2)
    monkeypatch.setattr("headgauge.api.calibrating._OWN_TEXT_TOKENS", 512)
    monkeypatch.setattr("headgauge.api.calibrating._OWN_TEXT_LEAST_LENGTH", 8)


def word_tokenizer(template=None, more=(), **special):
    """The commonest words of the bundled sample, and a few that tests need."""
    words = re.findall(r"[a-z]+", SAMPLE.read_text(encoding="utf-8").lower())
    common = sorted(set(words), key=lambda word: (-words.count(word), word))
    fixed = ["[PAD]", "[BOS]", "[EOS]", "[UNK]", "[MASK]", ".", ",", ":", '"', "na", "good", "bad"]
    vocabulary = list(dict.fromkeys([*fixed, *more, *common]))[: tiny.VOCAB]
    model = tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "[UNK]")
    inner = tokenizers.Tokenizer(model)
    inner.normalizer = tokenizers.normalizers.Lowercase()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if template:
        pair = f"{template} $B:1 [EOS]:1"
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            template, pair, [("[BOS]", 1), ("[EOS]", 2)]
        )
    names = {"unk_token": "[UNK]", "pad_token": "[PAD]", "bos_token": "[BOS]"} | special
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=inputs, **names
    )


@pytest.fixture(scope="session")
def make_tokenizer():
    return word_tokenizer


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Saved tiny checkpoints, with their tokenizers or processors."""
    root = tmp_path_factory.mktemp("models")
    wrapped = word_tokenizer("[BOS] $A [EOS]", mask_token="[MASK]", eos_token="[EOS]")
    names = {"id2label": dict(enumerate(["negative", "neutral", "positive"]))}
    parts = {
        "gpt2": (word_tokenizer(), {}),
        "bert": (wrapped, {}),
        "t5": (word_tokenizer("$A [EOS]", eos_token="[EOS]"), {}),
        "distilbert": (wrapped, names),
        "vit": (transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}), {}),
    }
    for family, (part, changes) in parts.items():
        tiny.build(family, **changes).save_pretrained(root / family)
        part.save_pretrained(root / family)
    return {family: str(root / family) for family in parts}


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """A tiny GPT-2 whose tokenizer knows enough names for the built-in task."""
    folder = tmp_path_factory.mktemp("speaker")
    tiny.build("gpt2").save_pretrained(folder)
    word_tokenizer(more=tiny.NAMES).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line here, and return its exit status, output and error output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["headgauge", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return (stopped.value.code or 0, *capsys.readouterr())

    return run
