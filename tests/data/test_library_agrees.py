"""Holds our ids and scored positions to those of the tokenizer's own calls, in every style."""

import pytest
import styles
import torch
from transformers.models.bart.modeling_bart import shift_tokens_right

from headgauge.batch import MAIN

TEXT, SECOND = " Ana left Paris in the year 1753.\n", "Who left Paris?"
CHAT = [
    {"role": "user", "content": "Who left Paris?"},
    {"role": "assistant", "content": "Ana left."},
    {"role": "user", "content": "The year?"},
    {"role": "assistant", "content": "the year 1753"},
]


@pytest.fixture(scope="module", params=styles.TOKENIZERS)
def tokenizer(request):
    return styles.TOKENIZERS[request.param]()


@pytest.fixture
def example(read_as):
    def first_example(tokenizer, task, row, model=None, **options):
        model = {"tokenizer": tokenizer, "max_length": 256} | (model or {})
        return read_as(task, [row], model=model, **options).get(0)

    return first_example


def ids(example, key="input_ids"):
    return example.inputs[key].tolist()


def scored_tokens(example):
    return example.targets[example.masks[MAIN]].tolist()


@pytest.mark.parametrize("length", [256, 9])
@pytest.mark.parametrize("task", ["classify", "causal", "embed"])
def test_a_text_is_what_the_tokenizer_makes_of_it(example, tokenizer, task, length):
    wanted = tokenizer(TEXT, truncation=True, max_length=length)["input_ids"]
    assert ids(example(tokenizer, task, {"text": TEXT}, seq_len=length)) == wanted


@pytest.mark.parametrize("length", [256, 13])
def test_a_pair_is_what_the_tokenizer_makes_of_it(example, tokenizer, length):
    wanted = tokenizer(TEXT, SECOND, truncation=True, max_length=length)
    row = {"sentence1": TEXT, "sentence2": SECOND}
    inputs = example(tokenizer, "classify", row, seq_len=length).inputs
    del wanted["attention_mask"]
    assert {key: value.tolist() for key, value in inputs.items()} == dict(wanted)


@pytest.mark.parametrize("prompt", ["The capital of France is", " The capital of France is"])
def test_a_prompt_and_its_answer_are_the_tokens_of_the_whole_text(example, tokenizer, prompt):
    whole = tokenizer(f"{prompt} Paris", return_special_tokens_mask=True)
    is_special = whole["special_tokens_mask"]
    wanted = whole["input_ids"][: len(is_special) - is_special[::-1].index(0)]
    if not is_special[0] and tokenizer.bos_token:
        wanted.insert(0, tokenizer.bos_token_id)
    n_answer = is_special.count(0) - len(tokenizer.tokenize(prompt))

    read = example(tokenizer, "causal", {"prompt": prompt, "answer": "Paris"})

    assert ids(read) == wanted[:-1]
    assert scored_tokens(read) == wanted[-n_answer:]


@pytest.mark.parametrize("columns", [("source", "target"), ("input", "output")])
def test_a_decoder_gets_the_targets_of_the_librarys_loss(example, tokenizer, columns):
    wanted = tokenizer(TEXT, text_target=SECOND)
    row = dict(zip(columns, (TEXT, SECOND), strict=True))
    read = example(tokenizer, "seq2seq", row, model={"decoder_start": 3})
    shifted = shift_tokens_right(torch.tensor([wanted["labels"]]), 0, 3)
    assert ids(read) == wanted["input_ids"]
    assert ids(read, "decoder_input_ids") == shifted[0].tolist()
    assert scored_tokens(read) == wanted["labels"]


def test_tagged_words_are_the_sentence_and_each_is_scored_at_its_start(example, tokenizer):
    words = ["Ana", "left", "Paris"]
    read = example(tokenizer, "tag", {"tokens": words, "tags": [1, 0, 2]}, classes=3)
    whole = tokenizer(" ".join(words), return_special_tokens_mask=True)
    n_opening = whole["special_tokens_mask"].index(0)
    starts = [n_opening + len(tokenizer.tokenize(" ".join(words[:i]))) for i in range(3)]
    assert ids(read) == whole["input_ids"]
    assert read.masks[MAIN].nonzero()[:, 0].tolist() == starts
    assert scored_tokens(read) == [1, 0, 2]


def test_an_answers_span_is_where_the_tokenizer_puts_its_characters(example, tokenizer):
    if not tokenizer.is_fast:
        pytest.skip("This tokenizer knows no offsets, and is refused.")
    read = example(tokenizer, "span", {"question": SECOND, "context": TEXT, "answer": "Paris"})
    wanted = tokenizer(SECOND, TEXT)
    start = TEXT.index("Paris")
    assert ids(read) == wanted["input_ids"]
    assert read.targets.tolist() == [wanted.char_to_token(0, i, 1) for i in (start, start + 4)]


@pytest.mark.parametrize("marking_replies", [False, True])
@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("template", styles.TEMPLATES)
def test_a_chat_scores_the_tokens_that_the_library_calls_the_assistants(
    example, template, bos, marking_replies
):
    oracle = styles.with_template(template, marking_replies=True)
    wanted = oracle.apply_chat_template(CHAT, return_dict=True, return_assistant_tokens_mask=True)
    tokenizer = styles.with_template(template, marking_replies=marking_replies)

    read = example(tokenizer, "causal", {"messages": CHAT}, bos=bos)

    is_predicted = read.masks[MAIN].roll(1).int().tolist()
    assert ids(read) == wanted["input_ids"]
    # Without marks, whatever a template writes after the last reply counts as a part of it.
    n_unknown = int(template == "ended" and not marking_replies)
    n_compared = len(is_predicted) - n_unknown
    assert is_predicted[:n_compared] == wanted["assistant_masks"][:n_compared]


@pytest.mark.parametrize("template", styles.TEMPLATES)
def test_a_prompt_that_is_a_chat_ends_where_the_reply_starts(example, template):
    tokenizer = styles.with_template(template, marking_replies=False)
    asked = tokenizer.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=False)
    other = [*CHAT[:2], {"role": "user", "content": "The cat?"}]
    row = {"prompt": CHAT[:3], "counterfactual": other, "answer": "the"}

    read = example(tokenizer, "causal", row)

    answer = scored_tokens(read)
    assert ids(read) == asked + answer[:-1]
    assert tokenizer.decode(asked + answer).endswith(" the" if template == "instruct" else "\nthe")
    asked = tokenizer.apply_chat_template(other, add_generation_prompt=True, return_dict=False)
    assert read.counterfactual["input_ids"].tolist() == asked + answer[:-1]


@pytest.mark.parametrize("template", styles.TEMPLATES)
@pytest.mark.parametrize("bos", [False, True])
def test_a_chat_that_is_only_watched_keeps_every_token(example, template, bos):
    tokenizer = styles.with_template(template, marking_replies=False)
    settings = {"conversation": CHAT[:3], "add_generation_prompt": True}
    wanted = tokenizer.apply_chat_template(**settings, return_dict=False)
    watched = {"scored": False}

    as_messages = example(tokenizer, "causal", {"messages": CHAT[:3]}, watched, bos=bos)
    text = tokenizer.apply_chat_template(**settings, tokenize=False)
    as_text = example(tokenizer, "causal", {"text": text}, watched, bos=False)

    assert ids(as_messages) == ids(as_text) == wanted


def test_a_long_chat_calls_its_template_only_for_the_turns_that_are_kept(example, monkeypatch):
    tokenizer = styles.with_template("chatml", marking_replies=False)
    calls = []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: calls.append(a) or apply(*a, **k)
    )
    counts = []
    for n_repeats in (10, 100):
        example(tokenizer, "causal", {"messages": CHAT * n_repeats})
        counts.append(len(calls))
        calls.clear()
    assert counts[0] == counts[1]


def test_sharegpt_tool_turns_reach_the_template(example):
    tokenizer = styles.TOKENIZERS["qwen"]()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    speakers = ["human", "function_call", "observation", "gpt"]
    texts = ["Who?", '{"name": "search", "arguments": {}}', "Ana", "She did."]
    turns = [{"from": who, "value": text} for who, text in zip(speakers, texts, strict=True)]

    read = example(tokenizer, "causal", {"conversations": turns})

    assert tokenizer.decode(ids(read)).split("<|end|>") == [
        *("user:Who?", "assistant:search", "tool:Ana", "assistant:She did.", "")
    ]
    assert tokenizer.decode(scored_tokens(read)) == "search<|end|>She did.<|end|>"
