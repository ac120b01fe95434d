"""Each kind of task head, against the library's own loss and a hook by hand."""

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

import headgauge as hg
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data
from headgauge.engine.running.fit import fitted
from headgauge.engine.scoring.choice import choose_metrics
from headgauge.pruning.choosing.statistics import random_direction
from headgauge.tasks import TASKS

ROWS = tiny.token_rows((21, 7, 18, 16, 20, 19))
SQUARE = torch.stack(tiny.token_rows([9] * 6))
SMALL = tiny.TEXT | {"num_hidden_layers": 2}
CROSS_ENCODER = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
SEVERAL = {"num_labels": 3, "problem_type": "multi_label_classification"}
# By task: the head, its settings, and the labels of a row.
HEADS = {
    "tag": (
        "TokenClassification",
        {"num_labels": 5},
        lambda ids: {"labels": (ids % 5).where(ids % 4 > 0, -100)[None]},
    ),
    "span": (
        "QuestionAnswering",
        {},
        lambda ids: {"start_positions": ids[:1] % 4, "end_positions": ids[1:2] % 3 + 4},
    ),
    "binary": ("SequenceClassification", SEVERAL, lambda ids: {"labels": ids[None, :3] % 2.0}),
}
every_task = pytest.mark.parametrize("task", HEADS)


def bert(head, **settings):
    torch.manual_seed(0)
    return tiny.sharpen(getattr(tf, f"BertFor{head}")(tf.BertConfig(**SMALL | settings)))


def case(task):
    head, settings, labels = HEADS[task]
    return bert(head, **settings), [{"input_ids": ids[None], **labels(ids)} for ids in ROWS]


def replacing(model, value=0.0):
    """L0H2."""

    def replace(_, args):
        z = args[0].clone()
        z[..., 16:24] = value
        return (z,)

    return model.bert.encoder.layer[0].attention.output.dense.register_forward_pre_hook(replace)


@torch.no_grad()
def library_loss(model, examples):
    counts = [int((e["labels"] >= 0).sum()) if "labels" in e else 1 for e in examples]
    return np.average([float(model(**example).loss) for example in examples], weights=counts)


@torch.no_grad()
def distributions(model, ids):
    """Log-probabilities, with a row for each choice that the model makes."""
    output = model(ids[None])
    if "start_logits" in output:
        return torch.cat([output.start_logits, output.end_logits]).log_softmax(1)
    if output.logits.ndim == 2:
        return functional.pad(output.logits.T, (1, 0)).log_softmax(1)
    return output.logits[0].log_softmax(1)


@every_task
def test_the_loss_is_the_librarys_own_with_accuracy_beside_it(task):
    model, examples = case(task)
    results = hg.ablate(model, examples, heads="L0H2")
    found, intact = results.ablation, library_loss(model, examples)
    with replacing(model):
        damage = library_loss(model, examples) - intact
    assert results.run.task == task and results.run.task_reason and "resumed" in found.runner
    assert found.baseline == pytest.approx(intact, abs=1e-5)
    assert found.delta[0][2] == pytest.approx(damage, abs=1e-5) and abs(damage) > 1e-3


@every_task
def test_accuracy_counts_tokens_whole_spans_or_labels(task):
    model, _ = case(task)
    examples, right = [], []
    for number, ids in enumerate(ROWS):
        chances = distributions(model, ids)
        labels = chances.argmax(1)
        if number % 3 == 0:
            labels[-1] = chances[-1].argmin()
        hits = labels == chances.argmax(1)
        right += [hits.all()] if task == "span" else [*hits]
        ends = dict(zip(("start_positions", "end_positions"), labels[:, None], strict=False))
        examples.append(
            {"input_ids": ids[None], **(ends if task == "span" else {"labels": labels[None]})}
        )
    found = hg.ablate(model, examples, heads="L1H0").ablation
    assert found.accuracy == pytest.approx(np.mean(right)) and 0.5 < found.accuracy < 1


@every_task
def test_without_labels_it_is_the_divergence_from_the_intact_model(task):
    model, _ = case(task)
    before = [distributions(model, ids) for ids in ROWS]
    with replacing(model):
        after = [distributions(model, ids) for ids in ROWS]
    gaps = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in zip(before, after, strict=True)])
    found = hg.ablate(model, ROWS, heads="L0H2").ablation
    assert found.metric.name == "kl"
    assert found.delta[0][2] == pytest.approx(float(gaps.mean()), rel=1e-3)


@every_task
def test_the_other_modes_and_commands_work_on_the_task(task):
    model, examples = case(task)
    attached = hg.attach(model)
    z = hg.record(attached, ROWS, heads="L0H2")["L0H2"]
    intact = library_loss(model, examples)
    with replacing(model, z.z[z.mask].mean(0)):
        damage = library_loss(model, examples) - intact
    audited = hg.audit(attached, examples, mode="mean", draws=1)
    assert audited.ablation.delta[0][2] == pytest.approx(damage, abs=1e-5) and audited.gauge
    together, apart = (
        hg.ablate(attached, examples, heads="L0H2", mode="resample", batch_size=n).ablation
        for n in (6, 1)
    )
    assert together.delta[0][2] == pytest.approx(apart.delta[0][2], abs=1e-5)
    pruned, results = hg.prune(attached, examples, fraction=0.25, eval_data=examples[:5])
    assert results.pruning.after.loss == pytest.approx(library_loss(pruned, examples[:5]), abs=1e-5)


@pytest.mark.parametrize("task", ["tag", "span", "binary"])
def test_prunings_direction_has_the_curvature_of_the_loss(task):
    n, logits = 600, torch.tensor([1.0, -2.0, 0.5])
    padded = functional.pad(logits, (0, 1), value=-torch.inf)
    row = padded[:, None].repeat(1, 2) if task == "span" else logits
    drawn = random_direction(row.expand(n, *row.shape), TASKS[task], np.random.default_rng(0))
    if task == "span":
        assert not drawn[:, 3].any()
        drawn = drawn[:, :3, 0]
    normaliser = (
        (lambda x: functional.softplus(x).sum()) if task == "binary" else (lambda x: x.logsumexp(0))
    )
    curvature = torch.autograd.functional.hessian(normaliser, logits / 2)
    np.testing.assert_allclose(
        drawn.reshape(n, 3).T @ drawn.reshape(n, 3) / n, curvature, atol=0.03
    )


@pytest.mark.parametrize(
    ("settings", "labels", "metric", "loss"),
    [
        ({}, [0, 1, 1, 0, 0, 1], None, functional.binary_cross_entropy_with_logits),
        (CROSS_ENCODER, [0, 1, 0.3, 0, 0.9, 1], None, functional.binary_cross_entropy_with_logits),
        (CROSS_ENCODER, [0, 1, 1, 0, 0, 1], "squared_error", functional.mse_loss),
        ({}, [0, 1, 0.3, 0, 0.9, 1], None, functional.mse_loss),
        ({}, [0, 4.5, 2, 0, 3, 1], None, functional.mse_loss),
        ({"problem_type": "regression"}, [0, 1, 1, 0, 0, 1], None, functional.mse_loss),
    ],
)
def test_one_output_is_a_logit_or_a_regression_by_config_and_labels(settings, labels, metric, loss):
    model, labels = bert("SequenceClassification", num_labels=1, **settings), torch.tensor(labels)
    found = hg.ablate(model, (SQUARE, labels), metric=metric, heads="L1H0").ablation
    expected = loss(model(SQUARE).logits[:, 0], labels.float())
    assert found.baseline == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("task", ["tag", "span"])
def test_a_callable_gets_the_real_output_and_the_labels(task):
    def loss(output, batch):  # The classes of a span are the positions, without padding.
        logits = output.mT if task == "tag" else output
        losses = functional.cross_entropy(logits, batch.targets, reduction="none")
        return losses if task == "tag" else losses.mean(1)

    model, examples = case(task)
    found = hg.ablate(model, examples, metric=loss, heads="L1H0").ablation
    assert found.baseline == pytest.approx(library_loss(model, examples), abs=1e-5)


@pytest.mark.parametrize("head", ["PreTraining", "MultipleChoice"])
def test_a_head_of_no_known_kind_is_scored_on_its_real_output(head):
    model = bert(head)
    ids = SQUARE.view(2, 3, 9) if head == "MultipleChoice" else SQUARE
    output = model(ids)
    before = torch.cat([t.flatten(1) for t in output.values()], 1)
    with replacing(model):
        after = torch.cat([t.flatten(1) for t in model(ids).values()], 1)
    change = ((after - before).square().sum(1) / before.square().sum(1)).mean().item()
    results = hg.ablate(model, {"input_ids": ids}, heads="L0H2")
    assert (results.run.task, results.ablation.metric.name) == ("other", "output_change")
    assert any("No loss is known" in note for note in results.run.notes)
    assert results.ablation.delta[0][2] == pytest.approx(change, rel=1e-3)

    def first(output, batch):
        return (output if head == "MultipleChoice" else output.seq_relationship_logits)[:, 0].mean()

    own = hg.ablate(model, {"input_ids": ids}, heads="L0H2", metric=first).ablation
    assert own.baseline == pytest.approx([*output.values()][-1][:, 0].mean().item(), abs=1e-5)


def test_the_padding_of_choices_is_masked():
    model, ids = bert("MultipleChoice"), SQUARE.view(2, 3, 9).clone()
    ids[:, 0, 5:] = 0
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    found = hg.ablate(model, batch, heads="L1H0", metric=lambda logits, _: logits[:, 0]).ablation
    assert found.baseline == pytest.approx(model(**batch).logits[:, 0].mean().item(), abs=1e-5)


def test_plain_rows_are_not_taken_for_multiple_choice():
    with pytest.raises(hg.HeadgaugeError, match=r"\[batch, choice, seq\]"):
        hg.ablate(bert("MultipleChoice"), SQUARE[:, :6])


class Encoder(nn.Module):
    """Its last linear layer, unless it is given a head, is the second of an MLP."""

    def __init__(self, pooled, **head):
        super().__init__()
        self.pooled, self.tokens = pooled, nn.Embedding(tiny.VOCAB, 12)
        self.block = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True)
        self.last = nn.ModuleDict(head)

    def forward(self, ids):
        x = self.block(self.tokens(ids))
        return nn.Sequential(*self.last.values())(x.mean(1) if self.pooled else x)


def test_a_classifier_may_have_as_many_classes_as_its_width():
    model, labels = tiny.sharpen(Encoder(True, fc=nn.Linear(12, 12))), torch.arange(6) * 2
    expected = functional.cross_entropy(model(SQUARE), labels).item()
    assert hg.ablate(model, (SQUARE, labels)).ablation.baseline == pytest.approx(expected, abs=1e-5)


def test_a_home_made_tagger_is_scored_on_each_token():
    model = tiny.sharpen(Encoder(False, fc=nn.Linear(12, 5), log=nn.LogSoftmax(-1)))
    expected = functional.nll_loss(model(SQUARE).mT, SQUARE % 5).item()
    found = hg.ablate(model, (SQUARE, SQUARE % 5)).ablation
    assert found.baseline == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("head", [{}, {"projection": nn.Linear(12, 12)}])
def test_neither_an_mlp_nor_a_projection_is_taken_for_a_classifier(head):
    assert hg.attach(tiny.sharpen(Encoder(True, **head))).spec.task.name == "embed"


@pytest.mark.parametrize(("fill", "task"), [(-3.0, "masked"), (-1e9, "causal")])
def test_a_finite_mask_that_leaks_is_named(fill, task):
    def masking(_, args):
        return (*args, torch.full((args[0].shape[1],) * 2, fill).triu(1))

    model = tiny.sharpen(Encoder(False, fc=nn.Linear(12, tiny.VOCAB)))
    model.block.register_forward_pre_hook(masking)
    attached = hg.attach(model)
    said = any("later tokens change earlier outputs" in note for note in attached.notes)
    assert (attached.spec.task.name, said) == (task, task == "masked")


def test_accuracy_counts_whole_answers(folders):
    model, tokenizer = hg.load(folders["gpt2"]), tf.AutoTokenizer.from_pretrained(folders["gpt2"])
    rows = []
    with torch.no_grad():
        model.lm_head.weight[:5] = 0  # It says no special token.
    for prompt, length, right in [("the good", 1, True), ("bad na", 3, True), ("of the", 4, False)]:
        ids = [tokenizer.bos_token_id, *tokenizer(prompt)["input_ids"]]
        for place in range(length):  # A wrong answer is wrong in its first token only.
            ranked = model(torch.tensor([ids])).logits[0, -1, 5:].argsort(descending=True) + 5
            ids.append(int(ranked[int(place == 0 and not right)]))
        answer = " ".join(tokenizer.convert_ids_to_tokens(ids[-length:]))
        rows.append({"prompt": prompt, "answer": answer})
    found = hg.ablate(model, rows, metric="accuracy", heads="L2H0").ablation
    assert (found.baseline, found.n_scored) == (pytest.approx(2 / 3), 3)


def test_a_part_of_the_data_is_scored_as_the_whole_is():
    model = hg.attach(bert("SequenceClassification", num_labels=1))
    data = read_data((SQUARE, torch.tensor([0, 1, 1, 0, 4, 2])), model.spec, DataOptions())
    assert choose_metrics(None, fitted(model, data).subset([0, 1]))[0].info.name == "squared_error"


@pytest.mark.parametrize("wrap", [lambda logits: logits, lambda logits: {"logits": logits}])
def test_a_subclass_of_the_librarys_may_return_its_logits_in_its_own_way(wrap):
    class Own(tf.BertForSequenceClassification):
        def forward(self, input_ids, **options):
            return wrap(super().forward(input_ids, **options).logits)

    model, labels = tiny.sharpen(Own(tf.BertConfig(**SMALL))), torch.arange(6) % 2
    expected = tf.BertForSequenceClassification.forward(model, SQUARE, labels=labels).loss.item()
    found = hg.ablate(model, (SQUARE, labels), heads="L1H0").ablation
    assert found.baseline == pytest.approx(expected, abs=1e-5)
