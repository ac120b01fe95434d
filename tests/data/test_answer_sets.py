"""Checks answers that are lists or token ids against a plain forward pass."""

import json
from pathlib import Path

import pytest
import styles
import tiny
import torch

import headgauge as hg

PROMPTS = ["the cat sat", "the cat left", "the year in", "the mat on"]
RIGHT, WRONG = [[20, 31, 42], [20], [25, 26], [31, 50]], [[60], [61, 62], [63, 64, 65], [60]]


@pytest.fixture(scope="module")
def tokenizer():
    return styles.TOKENIZERS["bert-uncased"]()


@pytest.fixture(scope="module")
def model(tokenizer):
    return tiny.build("gpt2", vocab_size=len(tokenizer))


def last_logits(model, tokenizer, prompt):
    with torch.no_grad():
        return model(torch.tensor([tokenizer(prompt)["input_ids"][:-1]])).logits[0, -1]


def rows_of_ids():
    return [
        {"prompt": prompt, "good_idx": right, "bad_id": wrong}
        for prompt, right, wrong in zip(PROMPTS, RIGHT, WRONG, strict=True)
    ]


ORACLES = {
    "logit_diff": lambda p, right, wrong: p[right].sum().log() - p[wrong].sum().log(),
    "prob_diff": lambda p, right, wrong: p[right].sum() - p[wrong].sum(),
    "loss": lambda p, right, wrong: -p[right].sum().log(),
}


@pytest.mark.parametrize("metric", ORACLES)
@pytest.mark.parametrize("form", ["ids", "csv", "texts"])
def test_a_set_of_answers_scores_its_summed_probability(model, tokenizer, metric, form):
    data, columns = rows_of_ids(), {"answer": "good_idx", "distractor": "bad_id"}
    if form == "csv":
        lines = [f'{r["prompt"]},"{r["good_idx"]}","{r["bad_id"]}"' for r in data]
        data = Path("task.csv")
        data.write_text("\n".join(["prompt,good_idx,bad_id", *lines]))
    if form == "texts":
        spell = tokenizer.convert_ids_to_tokens
        rows = [
            {"prompt": r["prompt"], "good": spell(r["good_idx"]), "bad": spell(r["bad_id"])}
            for r in data
        ]
        data, columns = Path("task.json"), {"answer": "good", "distractor": "bad"}
        data.write_text(json.dumps({"prompts": rows}))
        tokenizer = styles.TOKENIZERS["bert-cased"]()  # It has the same ids, and keeps capitals.
    wanted = [
        ORACLES[metric](last_logits(model, tokenizer, prompt).softmax(0), right, wrong)
        for prompt, right, wrong in zip(PROMPTS, RIGHT, WRONG, strict=True)
    ]

    results = hg.ablate(
        model, data, tokenizer=tokenizer, columns=columns, metric=metric, heads="L0H0"
    )

    assert results.ablation.baseline == pytest.approx(float(sum(wanted)) / 4, rel=1e-4, abs=1e-6)


def test_any_member_of_a_set_is_a_right_answer(model, tokenizer):
    best = [int(last_logits(model, tokenizer, prompt).argmax()) for prompt in PROMPTS]
    answers = [[best[0] ^ 1, best[0]], [best[1]], [best[2] ^ 1, best[2] ^ 2], [best[3], 9]]
    rows = [{"prompt": p, "a_id": a} for p, a in zip(PROMPTS, answers, strict=True)]
    settings = {"columns": {"answer": "a_id"}, "metric": "accuracy", "heads": "L0H0"}
    results = hg.ablate(model, rows, tokenizer=tokenizer, **settings)
    assert results.ablation.baseline == 0.75
    assert results.ablation.sanity.n_right == 3
    assert [row.answer_rank == 1 for row in results.prompts] == [True, True, False, True]


def test_direct_shares_of_sets_add_up_to_the_logit_difference(model, tokenizer):
    rows = [row | {"counterfactual": row["prompt"].replace("the", "a")} for row in rows_of_ids()]
    columns = {"answer": "good_idx", "distractor": "bad_id"}
    circuit = hg.trace(model, rows, tokenizer=tokenizer, columns=columns, edges=1, steps=2).circuit
    total = sum(map(sum, circuit.direct)) + sum(circuit.direct_other.values())
    assert total == pytest.approx(circuit.baseline, abs=1e-4)
    assert circuit.direct_other["spread over several answers"] != 0


def test_a_column_of_ids_that_holds_text_is_refused(model, tokenizer):
    rows = [{"prompt": "the cat", "answer_id": "sat"}]
    with pytest.raises(hg.HeadgaugeError, match="token ids"):
        hg.ablate(model, rows, tokenizer=tokenizer, columns={"answer": "answer_id"})


def test_a_chat_model_that_fails_plain_prompts_is_advised_to_get_chats():
    tokenizer = styles.with_template("chatml", marking_replies=False)
    model = tiny.build("gpt2", vocab_size=len(tokenizer))
    texts = [f"the year {number}" for number in range(16)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    advised = []
    for prompts in (texts, chats):
        rows = [{"prompt": prompt, "answer": "the"} for prompt in prompts]
        [doubt] = hg.ablate(model, rows, tokenizer=tokenizer, heads="L0H0").ablation.sanity.doubts
        advised.append("list of messages" in doubt.advice)
    assert advised == [True, False]
