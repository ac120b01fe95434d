import json
from dataclasses import replace

import pytest
import tiny
import torch

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.spelling import on_command_line

YEAR = [{"prompt": "the year 13", "answer": "53"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def ids(data, i=0):
    return data.get(i).inputs["input_ids"].tolist()


def test_the_loss_on_a_table_of_questions_and_sentences_is_that_of_the_pairs(pieces):
    model = tiny.build("distilbert")
    rows = [("who sat?", "the cat sat", 2), ("who left?", "good cat", 0)]
    questions, sentences, labels = map(list, zip(*rows, strict=True))
    batch = pieces(questions, sentences, padding=True, return_tensors="pt")
    right = model(batch["input_ids"], batch["attention_mask"], labels=torch.tensor(labels)).loss
    table = [dict(zip(("question", "sentence", "label"), row, strict=True)) for row in rows]
    results = hg.ablate(model, table, tokenizer=pieces, heads="L0H0")
    assert results.ablation.baseline == pytest.approx(right.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("#1 String\t#2 String\tQuality", {}),
        ("question1\tquestion2\tis_duplicate", {"text_column": "question1"}),
        ("query\tpassage\tlabel", {}),
        ("question\tcontext\tlabel", {}),
        ("question\tanswer\tlabel", {}),
        ("sentence1\tsentence2\ttarget", {}),
        ("a\tb\tc", {"columns": {"text": "a", "text_pair": "B", "label": "c"}}),
    ],
)
def test_pairs_by_their_usual_names(read_as, pieces, header, options):
    content = f"n\t{header}\n7\twho sat\tthe cat\t1\n"
    data = read_as("classify", "a.tsv", content, classes=2, **options)
    assert ids(data) == pieces("who sat", "the cat")["input_ids"] and data.get(0).targets == 1
    roles = dict(zip(("text", "text_pair", "label"), header.split("\t"), strict=True))
    assert (data.info.columns, data.info.unused_columns) == (roles, ("n",))


def test_a_second_text_of_unknown_name_is_noted_and_a_role_can_be_left_out(read_as, pieces):
    row = {"id": "a1", "title": "who sat", "text": "the cat", "label": 1}
    (note,) = read_as("classify", [row], classes=2).notes
    assert "'title'" in note and "'id'" not in note and "text_pair" in note
    alone = read_as("embed", [{"sentence1": "who", "sentence2": "cat"}], columns={"text_pair": ""})
    assert ids(alone) == pieces("who")["input_ids"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"question": "a"}}, "Unknown role"),
        ({"columns": {"text": "a"}, "text_column": "b"}, "Both 'a' and 'b'"),
        ({"columns": {"text": "a", "label": "a"}}, "cannot be both"),
        ({"columns": {"prompt": "a"}, "text_column": "b"}, "only one of them"),
    ],
)
def test_contradictory_columns_are_refused(options, message):
    with pytest.raises(hg.HeadgaugeError, match=message):
        DataOptions(**options)


def test_named_columns_must_exist_and_have_a_use(read_as):
    row = {"text": "the cat", "other": "sat"}
    with on_command_line(), pytest.raises(hg.HeadgaugeError, match="--column text_pair=NAME"):
        read_as("embed", [row], columns={"text_pair": "missing"})
    with pytest.raises(hg.HeadgaugeError, match="cannot play answer"):
        read_as("causal", [row], columns={"answer": "other"})
    with pytest.raises(hg.HeadgaugeError, match="to score answers alone"):
        read_as("causal", [{"q": "who", "a": "cat"}])
    assert "takes no label" in read_as("causal", [row], label_column="other").notes[-1]


def test_an_answer_may_continue_the_last_word(read_as, merges):
    spaced, joined = read_as("causal", YEAR), read_as("causal", YEAR, space=False)
    for data, answer in ((spaced, " 53"), (joined, "53")):
        example = data.get(0)
        assert example.targets[example.masks["main"]].tolist() == merges(answer)["input_ids"]
        assert data.info.first_example == f"<s>the year 13⟦{answer}⟧" and data.answers
    assert spaced.other_spacing().fingerprint == joined.fingerprint
    assert joined.other_spacing().fingerprint == spaced.fingerprint
    assert read_as("causal", [{"prompt": "the\n", "answer": "53"}]).other_spacing is None
    text = read_as("causal", ["the cat"])
    assert text.other_spacing is None and not text.answers


def test_the_rest_of_a_word_is_spelled_as_one(read_as, pieces):
    data = read_as("masked", [{"prompt": "the ca[MASK] sat", "answer": "t"}], space=False)
    example = data.get(0)
    assert pieces.convert_ids_to_tokens(example.targets[example.masks["main"]]) == ["##t"]


def test_what_is_shown_survives_derived_data_and_keeps_the_scored_part(read_as):
    rows = [
        {"prompt": "the cat sat " * n, "answer": "cat", "distractor": "year", "n": n}
        for n in (90, 3)
    ]
    data = read_as("causal", rows, model={"max_length": None})
    shown = data.info.first_example
    assert shown.endswith("sat⟦ cat⟧ (against ⟦ year⟧)") and " … " in shown and len(shown) < 300
    for derived in (data.subset([0]), replace(data)):
        assert (derived.info.first_example, derived.info.unused_columns) == (shown, ("n",))
    plain = read_as("causal", [{"text": "the cat", "n": 1}, {"text": "cat sat", "n": 2}])
    assert plain.with_donors(0).info.columns == {"text": "text"}
    bare = read_as("causal", torch.tensor([[5, 6, 7]]), model={"tokenizer": None})
    assert bare.info.first_example == "5⟦ 6 7⟧"
    assert "1 row was skipped for length" in read_as("causal", rows).notes[0]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "the cat", "input": "sat", "output": "53"},
        {
            "conversations": [
                {"from": "human", "value": "the cat\n\nsat"},
                {"from": "gpt", "value": "53"},
            ]
        },
        {
            "prompt": [{"role": "user", "content": [{"type": "text", "text": "the cat\n\nsat"}]}],
            "completion": [{"role": "assistant", "content": "53"}],
        },
    ],
)
def test_chats_as_trainers_keep_them(read_as, merges, monkeypatch, row):
    monkeypatch.setattr(merges, "chat_template", TEMPLATE)
    data = read_as("causal", "a.json", json.dumps([row | {"source": "web"}], indent=1))
    assert data.info.first_example == "user:the cat\n\nsat\nassistant:⟦53\n⟧"


def test_an_instruction_without_a_template_scores_its_output_alone(read_as):
    data = read_as("causal", [{"instruction": "the cat", "input": "", "output": "53"}])
    assert data.info.first_example == "<s>the cat\n⟦53⟧"


def test_minimal_pairs(read_as):
    plain = read_as("causal", [{"prompt": "the cat", "answer": "sat", "distractor": "year"}])
    pair = {"sentence_good": "the cat sat in", "sentence_bad": "the cat year in"}
    parts = {"prefix": "the cat", "word_good": "sat", "word_bad": "year"}
    for more in ({f"one_prefix_{k}": v for k, v in parts.items()}, {"one_prefix_method": True}):
        assert read_as("causal", [pair | more]).fingerprint == plain.fingerprint
    assert "not compared" in read_as("causal", [pair]).notes[0]


def test_minus_one_is_no_label_unless_it_may_be_a_class(read_as):
    def read(*labels):
        return read_as("classify", [{"text": "cat", "label": y} for y in labels], classes=2)

    assert read(-1, -1).get(0).targets is None
    assert read(0, -1, 1).batch([0, 1]).targets.tolist() == [0, 1]
    with pytest.raises(hg.HeadgaugeError, match="The label '-1'"):
        read(-1, 1)


def test_a_column_for_each_class(read_as):
    data = read_as("binary", "a.csv", "text,b,a\nthe cat,1,0\n", classes="ab")
    assert data.get(0).targets.tolist() == [0, 1]


def test_a_key_missing_from_the_first_record_changes_no_other_row(read_as):
    whole = {"question": "who", "sentence": "the cat", "label": 1}
    for key in ("question", "label"):
        short = {name: cell for name, cell in whole.items() if name != key}
        data = read_as("classify", [short, whole], classes=2)
        assert data.fingerprint == read_as("classify", [whole], classes=2).fingerprint
        assert "1 row was skipped" in data.notes[0]


def test_tool_calls_are_scored_only_through_a_template_that_writes_them(
    read_as, merges, monkeypatch
):
    turns = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [{"n": "up"}]}]
    rows = [{"messages": turns, "tools": [{"name": "lift"}]}]
    monkeypatch.setattr(merges, "chat_template", TEMPLATE)
    with pytest.raises(hg.HeadgaugeError, match="does not write tool calls"):
        read_as("causal", rows)
    calls = TEMPLATE.replace("m.content", "m.tool_calls[0].n if m.tool_calls else m.content")
    monkeypatch.setattr(merges, "chat_template", "{{ tools[0].name }} " + calls)
    assert read_as("causal", rows).info.first_example == "lift user:go\nassistant:⟦up\n⟧"


def test_sources_and_targets(read_as, pieces):
    nested = [{"translation": {"en": "the cat", "ro": "53"}}]
    with pytest.raises(hg.HeadgaugeError, match="found: en, ro"):
        read_as("seq2seq", nested)
    for data in (
        read_as("seq2seq", nested, columns={"text": "en", "text_pair": "ro"}),
        read_as("seq2seq", [{"source": "the cat", "target": 53}]),
        read_as("seq2seq", [{"article": "the cat", "highlights": "53"}]),
    ):
        assert data.get(0).targets.tolist() == pieces("53")["input_ids"]


def test_a_query_with_several_passages_gives_a_row_for_each(read_as):
    pairs = [{"query": "who", "passage": p, "label": y} for p, y in (("cat", 1), ("sat", 0))]
    expected = read_as("binary", pairs, classes=1).fingerprint
    listed = {"passages": {"passage_text": ["cat", "sat"], "is_selected": [1, 0]}}
    for rest in (listed, {"positive": "cat", "negative": ["sat"]}):
        assert read_as("binary", [{"query": "who"} | rest], classes=1).fingerprint == expected


@pytest.mark.parametrize("task", ["span", "tag", "binary"])
def test_plain_text_suits_every_task(read_as, pieces, task):
    data = read_as(task, ["Today I left"], classes=2)
    assert ids(data) == pieces("Today I left")["input_ids"] and data.get(0).targets is None
    text = read_as(task, "a.txt", "Today I left", classes=2)
    assert text.fingerprint == data.fingerprint
