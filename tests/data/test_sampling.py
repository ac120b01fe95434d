"""Checks that rows are taken and split at random, and that rows which belong together stay so."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from torch.utils.data import DataLoader

import headgauge as hg
from headgauge.data.sampling import set_apart, take, take_ids

WORDS = ["the", "cat", "sat", "who", "left", "in", "good", "bad"]


def distinct_texts(count):
    return [
        " ".join(words) for words in itertools.islice(itertools.product(WORDS, repeat=4), count)
    ]


def test_every_row_is_equally_likely_and_a_larger_draw_holds_a_smaller_one():
    counts = Counter(i for seed in range(2000) for i in take_ids(10, 3, seed))
    assert all(530 < counts[i] < 670 for i in range(10))  # Each is 600, give or take 20.
    assert set(take_ids(100, 5, seed=1)) < set(take_ids(100, 20, seed=1))
    assert take_ids(100, 5, seed=1) == take_ids(100, 5, seed=1) != take_ids(100, 5, seed=2)


def test_a_draw_takes_whole_groups():
    rows = [f"{query} {candidate}" for candidate in range(4) for query in range(30)]
    drawn = take(rows, 12, 0, group_of=lambda row: row.split()[0])
    assert list(Counter(row.split()[0] for row in drawn).values()) == [4, 4, 4]


@pytest.mark.parametrize("seed", range(20))
def test_no_tie_crosses_a_split(seed):
    rng = random.Random(seed)
    ties = [[rng.choice([None, rng.randrange(150)]) for _ in range(100)] for _ in range(2)]
    apart = set_apart(ties, 20, seed)
    assert 20 <= len(apart) <= 50
    for keys in ties:
        outside = {key for row, key in enumerate(keys) if row not in apart}
        assert not ({keys[row] for row in apart} - {None}) & outside


@pytest.mark.parametrize("form", ["list", "file", "generator", "batches", "loader"])
def test_a_sample_of_sorted_rows_has_both_classes(read_as, form):
    labels = [0] * 200 + [1] * 200
    rows = [{"text": t, "label": y} for t, y in zip(distinct_texts(400), labels, strict=True)]
    ready = [{"input_ids": torch.tensor([5, 6]), "labels": torch.tensor(y)} for y in labels]
    table = "text,label\n" + "".join(f"{row['text']},{row['label']}\n" for row in rows)
    data, content = {
        "list": (rows, None),
        "file": ("sorted.csv", table),
        "generator": (iter(rows), None),
        "batches": (list(DataLoader(ready, 8)), None),
        "loader": (DataLoader(ready, 8), None),
    }[form]
    sample = read_as("classify", data, content, classes=2, batches=8)
    assert sample.size == 64
    assert 20 < sum(int(sample.get(i).targets) for i in range(64)) < 44


def test_a_sample_of_an_array_reaches_its_end(read_as):
    sample = read_as("causal", np.arange(200).repeat(3).reshape(200, 3), batches=2)
    assert max(int(sample.get(i).inputs["input_ids"][0]) for i in range(16)) > 100


@pytest.mark.parametrize("seed", range(5))
def test_a_prompt_and_the_row_that_swaps_it_stay_on_one_side(read_as, seed):
    texts = distinct_texts(40)
    rows = [
        {"prompt": texts[i], "counterfactual": texts[i ^ 1], "answer": ["cat", "year 13"][i % 2]}
        for i in range(40)
    ]
    _, apart = read_as("causal", rows).split(20, seed)
    assert len(apart) == 20
    assert {i ^ 1 for i in apart} == set(apart)


def test_pruning_is_not_judged_on_one_class_of_a_table_that_lists_them_in_turn(pieces):
    model = tiny.build("distilbert", num_labels=5)
    with torch.no_grad():
        model.classifier.bias[4] = 1e3  # It always answers with the class of every fifth row.
    rows = [{"text": text, "label": i % 5} for i, text in enumerate(distinct_texts(400))]

    _, results = hg.prune(model, rows, tokenizer=pieces, fraction=0.25)

    assert 0.08 < results.pruning.before.task["accuracy"] < 0.32
    assert [doubt.kind for doubt in results.pruning.doubts] == ["chance"]
    assert any("no better than chance" in note for note in results.run.notes)


def test_copies_of_a_row_do_not_both_choose_and_judge(read_as):
    data = read_as("classify", distinct_texts(20) * 10, classes=2)
    rest, apart = data.split(40, seed=0)
    assert len(apart) == 40
    assert not {i % 20 for i in rest} & {i % 20 for i in apart}


def test_rows_that_the_evaluation_data_holds_too_choose_nothing(pieces):
    model = tiny.build("distilbert")
    texts = distinct_texts(120)
    settings = {"tokenizer": pieces, "fraction": 0.25, "eval_data": texts[90:]}
    overlapping = hg.prune(model, texts[:100], **settings)[1]
    disjoint = hg.prune(model, texts[:90], **settings)[1]
    assert overlapping.pruning.after.loss == pytest.approx(disjoint.pruning.after.loss, rel=1e-3)
    assert overlapping.run.data.fingerprint == disjoint.run.data.fingerprint
