"""Tests inputs that are tokenised already, in tables and in batches."""

import pytest
import torch

import headgauge as hg
from headgauge.tasks import TASKS

CLASSES = ["bad", "good"]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_reader(read_as, task):
    data = read_as(task, [{"input_ids": [2, 5, 6, 7, 8, 3]}], classes=2)
    assert data.size == 1 and data.get(0).inputs["input_ids"][0] == 2


@pytest.mark.parametrize("inputs", ['"text": "the cat"', '"input_ids": [2, 5, 6, 3]'])
def test_a_tokenised_table_reads_its_labels_as_a_table_of_text_does(read_as, inputs):
    labels = ['"Good"', "null", '"-"', '"bad"']
    lines = "\n".join(f'{{{inputs}, "label": {label}, "id": 7}}' for label in labels)
    data = read_as("classify", "a.jsonl", lines, classes=CLASSES)
    batch = data.batch(range(data.size))
    assert batch.inputs["input_ids"].tolist() == [[2, 5, 6, 3]] * 2
    assert batch.targets.tolist() == [1, 0]
    assert data.notes == ["2 rows were skipped for lack of a label."]
    assert data.info.unused_columns == ("id",)


def test_the_labels_of_a_batch_are_the_models_numbers_and_never_its_names(read_as):
    row = '{"input_ids": [5, 6], "label": 1}'
    assert read_as("classify", "a.jsonl", row, classes=["1", "2"]).get(0).targets == 0
    batch = {"input_ids": torch.tensor([[5, 6]]), "label": torch.tensor([1])}
    assert read_as("classify", batch, classes=["1", "2"]).get(0).targets == 1
    with pytest.raises(hg.HeadgaugeError, match="labels of ready batches are text"):
        read_as("classify", batch | {"label": ["good"]}, classes=CLASSES)


def test_a_language_model_leaves_the_class_of_a_tokenised_row_unused(read_as):
    data = read_as("causal", "a.jsonl", '{"input_ids": [5, 6, 7], "label": 1}')
    example = data.get(0)
    assert example.targets[example.masks["main"]].tolist() == [6, 7]
    assert data.info.unused_columns == ("label",)


def test_a_causal_models_labels_are_shifted_once_the_padding_is_off(read_as):
    batch = {
        "input_ids": torch.tensor([[0, 5, 6, 7, 8]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1, 1]]),
        "labels": torch.tensor([[-100, 5, -100, 7, 8]]),
    }
    example = read_as("causal", batch).get(0)
    assert example.inputs["input_ids"].tolist() == [5, 6, 7, 8]
    assert example.masks["main"].tolist() == [False, True, True, False]
    assert example.targets[example.masks["main"]].tolist() == [7, 8]
    assert batch["labels"].tolist() == [[-100, 5, -100, 7, 8]]


def test_an_answers_positions_count_from_the_first_real_token(read_as):
    batch = {
        "input_ids": torch.tensor([[0, 0, 5, 6, 7, 8]]),
        "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]]),
        "start_positions": torch.tensor([3]),
        "end_positions": torch.tensor([4]),
    }
    example = read_as("span", batch).get(0)
    assert example.inputs["input_ids"][example.targets].tolist() == [6, 7]


def test_a_loader_is_read_no_further_than_the_examples_that_were_asked_for(read_as):
    loader = iter(torch.arange(5, 35).reshape(5, 3, 2))
    assert read_as("embed", loader, batches=2, batch_size=3).size == 6
    assert len(list(loader)) == 3
