"""The task's own figures, against plain forward passes and scikit-learn."""

import math

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from scipy.stats import spearmanr
from sklearn.metrics import label_ranking_average_precision_score, roc_auc_score
from torch.nn import functional

import headgauge as hg
from headgauge.data.sampling import set_apart
from headgauge.pruning.figures import scores

ROWS = tiny.token_rows([9, 14, 11, 12] * 6)
WORDS = ["good", "bad", "na", "the", "of", "and", "a", "to", "in", "it"]


def texts(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(4, 10))) for _ in range(count)]


def bert(head, **changes):
    torch.manual_seed(0)
    config = tf.BertConfig(**tiny.TEXT | {"num_hidden_layers": 1} | changes)
    return tiny.sharpen(getattr(tf, f"Bert{head}")(config))


def both_sides(model, evaluation, data=ROWS, **options):
    """Each model, with the figures that were found for it."""
    cut, results = hg.prune(model, data, heads="L0H1", refit=False, eval_data=evaluation, **options)
    before, after = results.pruning.before, results.pruning.after
    assert before.loss != after.loss
    with torch.no_grad():
        yield from ((model, before.task), (cut, after.task))


@pytest.fixture(scope="module")
def tokenizer(make_tokenizer):
    return make_tokenizer("[BOS] $A [EOS]", eos_token="[EOS]")


def test_perplexity_is_given_whatever_the_metric():
    for model, task in both_sides(tiny.build("gpt2"), ROWS[:7], metric="kl"):
        logits = torch.cat([model(row[None]).logits[0, :-1] for row in ROWS[:7]])
        targets = torch.cat([row[1:] for row in ROWS[:7]])
        perplexity = math.exp(functional.cross_entropy(logits, targets))
        accuracy = float((logits.argmax(1) == targets).float().mean())
        assert task == pytest.approx({"perplexity": perplexity, "accuracy": accuracy}, rel=1e-4)


def test_exact_match_is_that_of_greedy_answers(make_tokenizer):
    source, words = tiny.build("gpt2"), make_tokenizer()

    def answer(model, prompt):
        ids = torch.tensor([[1, *words(prompt)["input_ids"]]])
        for _ in range(2):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
        return words.decode(ids[0, -2:], clean_up_tokenization_spaces=False)

    rows = [{"prompt": text, "answer": answer(source, text)} for text in texts(15, 0)]
    for model, task in both_sides(source, rows, tokenizer=words):
        expected = np.mean([answer(model, row["prompt"]) == row["answer"] for row in rows])
        assert task["exact_match"] == pytest.approx(expected)
    assert 0 < expected < 1


def test_a_classifier_is_scored_by_its_labels_or_else_by_agreement():
    source, labels = bert("ForSequenceClassification"), np.arange(24) % 3 % 2
    rows = [{"input_ids": row, "label": int(y)} for row, y in zip(ROWS, labels, strict=True)]
    for model, task in both_sides(source, rows):
        chances = torch.cat([model(row[None]).logits.softmax(1) for row in ROWS]).numpy()
        accuracy, auc = np.mean(chances.argmax(1) == labels), roc_auc_score(labels, chances[:, 1])
        assert task == pytest.approx({"accuracy": accuracy, "auc": auc})
    answers = []
    for model, task in both_sides(source, ROWS):
        answers.append(torch.cat([model(row[None]).logits.argmax(1) for row in ROWS]))
        assert task == pytest.approx({"agreement": np.mean((answers[0] == answers[-1]).numpy())})


@pytest.mark.parametrize("graded", [False, True])
def test_a_reranker_is_scored_by_query_and_a_regression_by_rank(tokenizer, graded):
    queries, passages = np.repeat(texts(6, 1), 4).tolist(), texts(24, 2)
    labels = np.arange(24) % 5 if graded else np.arange(24) % 4 == 1
    table = zip(queries, passages, labels.astype(int).tolist(), strict=True)
    rows = [{"query": q, "passage": p, "label": y} for q, p, y in table]
    source = bert("ForSequenceClassification", num_labels=1)
    for model, task in both_sides(source, rows, rows, tokenizer=tokenizer):
        inputs = tokenizer(queries, passages, padding=True, return_tensors="pt")
        logits = model(**inputs).logits[:, 0].numpy()
        if graded:
            assert task == pytest.approx({"spearman": spearmanr(logits, labels)[0]})
            continue
        # With one relevant row a query, this is the mean reciprocal rank.
        mrr = label_ranking_average_precision_score(labels.reshape(6, 4), logits.reshape(6, 4))
        others = {"auc": roc_auc_score(labels, logits), "accuracy": np.mean((logits > 0) == labels)}
        assert task == pytest.approx({"mrr": mrr} | others)


def test_entities_by_hand():
    true = [["B-PER", "I-PER", "O", "B-LOC", "B-LOC"], ["I-LOC", "S-PER", "B-PER", "E-PER"]]
    given = [["I-PER", "I-PER", "O", "B-LOC", "I-LOC"], ["B-LOC", "O", "B-PER", "I-PER"]]
    assert scores.entity_f1(given, true) == 2 * 3 / (4 + 6)
    assert math.isnan(scores.entity_f1(given, [["O"] * 5, ["O"] * 4]))
    assert not scores.are_entity_tags(["NOUN", "O", "B-X"])


def test_a_taggers_entities_stay_within_their_sentences():
    names = ["O", "B-PER", "I-PER"]
    source = bert("ForTokenClassification", id2label=dict(enumerate(names)))
    rows = [{"input_ids": row, "labels": row % 3} for row in ROWS]
    for model, task in both_sides(source, rows):
        given = [[names[n] for n in model(row[None]).logits[0].argmax(1)] for row in ROWS]
        expected = scores.entity_f1(given, [[names[n] for n in row % 3] for row in ROWS])
        assert task["entity_f1"] == pytest.approx(expected) and expected > 0


def test_spans_are_the_best_that_end_after_they_start():
    source = bert("ForQuestionAnswering")

    def best(model, row):
        output = model(row[None])
        spans = [(a, b) for b in range(len(row)) for a in range(b + 1)]
        return max(spans, key=lambda s: output.start_logits[0, s[0]] + output.end_logits[0, s[1]])

    distinct = [torch.randperm(90)[: len(row)] + 5 for row in ROWS]
    true = [best(source, row) if i % 2 else (2, 6) for i, row in enumerate(distinct)]
    rows = [
        {"input_ids": row, "start_positions": a, "end_positions": b}
        for row, (a, b) in zip(distinct, true, strict=True)
    ]
    for model, task in both_sides(source, rows):
        given = [best(model, row) for row in distinct]
        sets = [[{*range(a, b + 1)} for a, b in pair] for pair in zip(given, true, strict=True)]
        exact = np.mean([a == b for a, b in sets])
        f1 = np.mean([2 * len(a & b) / (len(a) + len(b)) for a, b in sets])
        assert task == pytest.approx({"exact_match": exact, "token_f1": f1})


def embedded(model, tokenizer, sentences):
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in sentences]
    return functional.normalize(torch.cat([state.mean(1) for state in states]))


@pytest.mark.parametrize("kept_back", [False, True])
def test_an_embedder_reads_scored_pairs_as_two_texts(tokenizer, kept_back):
    first, second, given = texts(30, 3), texts(30, 4), np.arange(30) % 7 / 2
    table = zip(first, second, given, strict=True)
    rows = [{"sentence1": a, "sentence2": b, "score": y} for a, b, y in table]
    judged = set_apart([range(30)], 6, seed=0) if kept_back else slice(None)
    evaluation = None if kept_back else rows
    for model, task in both_sides(bert("Model"), evaluation, rows, tokenizer=tokenizer):
        cosines = (embedded(model, tokenizer, first) * embedded(model, tokenizer, second)).sum(1)
        assert task["spearman"] == pytest.approx(spearmanr(cosines[judged], given[judged])[0])
        assert list(task) == ["spearman", "neighbours_kept"]


def test_neighbours_are_sought_among_distinct_texts(tokenizer, monkeypatch):
    monkeypatch.setattr(scores, "_ROWS_AT_ONCE", 7)
    sentences, nearest = texts(30, 5), []
    for model, task in both_sides(bert("Model"), sentences * 2, tokenizer=tokenizer):
        vectors = embedded(model, tokenizer, sentences)
        nearest.append(torch.cdist(vectors, vectors).argsort(1)[:, 1])
        expected = float((nearest[0] == nearest[-1]).float().mean())
        assert task == pytest.approx({"neighbours_kept": expected})
    assert expected < 1
