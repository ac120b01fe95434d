"""The check that the intact model does its task on the data."""

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from scipy import stats
from torch.nn import functional

import headgauge as hg
from headgauge.ablation.sanity import guessing, labels, language
from headgauge.ablation.sanity.predictions import Predictions
from headgauge.batch import InputSpec
from headgauge.report import terminal
from headgauge.report.findings import notes
from headgauge.tasks import CLASSIFY

IDS = torch.stack(tiny.token_rows([9] * 48))
SPEC = InputSpec(task=CLASSIFY, modalities=("text",))


def sanity_of(model, data, **options):
    return hg.ablate(model, data, heads="L0H0", **options).ablation.sanity


def kinds(sanity):
    return [doubt.kind for doubt in sanity.doubts]


def bert(head, **changes):
    torch.manual_seed(0)
    config = transformers.BertConfig(**tiny.TEXT | {"num_hidden_layers": 1} | changes)
    return tiny.sharpen(getattr(transformers, f"BertFor{head}")(config)).requires_grad_(False)


def decisive(model):
    """Its logits on `IDS`, after its classes are made about equally likely and far apart."""
    logits = model(IDS).logits.flatten(0, -2)
    model.classifier.bias.sub_(logits.mean(0)).mul_(8 / logits.std(0))
    model.classifier.weight.mul_(8 / logits.std(0)[:, None])
    return model(IDS).logits


def predictions(logits, target):
    losses, rows = -torch.tensor(logits).log_softmax(1).numpy(), np.arange(len(target))
    options, shuffled = np.full(len(rows), logits.shape[1]), losses[rows, np.roll(target, 1)]
    said = logits.argmax(1)
    return Predictions(rows, target, said, losses[rows, target], options, shuffled, np.empty(0))


def test_swapped_labels_are_said_first_everywhere(capsys):
    model = bert("SequenceClassification", id2label={0: "cat", 1: "dog"})
    logits = decisive(model)
    assert kinds(sanity_of(model, (IDS, logits.argmax(1)))) == []
    results = hg.ablate(model, (IDS, logits.argmin(1)), progress=True, out="out")
    assert "Beware: The intact model is no better than chance" in capsys.readouterr().err
    sanity = hg.read_results("out").ablation.sanity
    assert kinds(sanity) == ["chance", "swapped"] and "'cat' for 'dog'" in sanity.doubts[1].finding
    assert sanity.value == pytest.approx(
        float(functional.cross_entropy(logits, logits.argmin(1))), 1e-5
    )
    assert (sanity.chance, sanity.accuracy) == (pytest.approx(np.log(2)), 0)
    assert repr(results).splitlines()[1] == str(sanity.doubts[0])
    terminal.show(results)
    out = capsys.readouterr().out
    assert out.index("no better than chance") < out.index("Damage")


def test_two_swapped_classes_of_ten_are_named_though_the_rest_is_right():
    truth = np.arange(100) % 10
    found = predictions(np.eye(10)[truth] * 5, np.array([0, 1, 7, 3, 4, 5, 6, 2, 8, 9])[truth])
    (doubt,) = labels.judge_classes(found, SPEC, CLASSIFY).doubts
    assert "2 for 7, 7 for 2" in doubt.finding


def alarms(n, shares, accuracy):
    """How often a confident classifier that is right at that rate is doubted."""
    random, k, doubted = np.random.default_rng(0), len(shares), 0
    for _ in range(200):
        target = random.choice(k, n, p=shares)
        said = (target + (random.random(n) > accuracy) * random.integers(1, k, n)) % k
        found = predictions(np.eye(k)[said] * random.uniform(2, 8, (n, 1)), target)
        doubted += bool(labels.judge_classes(found, SPEC, CLASSIFY).doubts)
    return doubted / 200


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.85, 0.15], [1, 0], [0.2] * 5])
def test_a_good_classifier_is_seldom_doubted_however_little_the_data(shares):
    assert max(alarms(n, shares, 0.9) for n in (1, 2, 4, 8, 16, 64)) <= 0.025
    assert alarms(64, shares, 1 / len(shares)) > 0.9


def test_a_good_regression_is_seldom_doubted_however_little_the_data():
    def doubted(n, predict):
        target = random.normal(size=(n, 1))
        found = Predictions(np.arange(n), target, predict(target), *[np.empty(0)] * 4)
        return bool(labels.judge_numbers(found).doubts)

    random = np.random.default_rng(0)
    for n in (1, 2, 4, 8, 32):
        assert np.mean([doubted(n, lambda y: random.normal(y, 0.45)) for _ in range(200)]) <= 0.025
    for n in (24, 64):
        for predict in (np.zeros_like, np.negative, lambda y: y + 3):
            assert np.mean([doubted(n, predict) for _ in range(100)]) > 0.9


def test_a_tagger_that_always_gives_the_commonest_tag():
    model = bert("TokenClassification", num_labels=3)
    tags = decisive(model).argmax(2)
    assert kinds(sanity_of(model, {"input_ids": IDS, "labels": tags})) == []
    model.classifier.bias[0] += 100
    tags = (IDS % 7 == 0).long().where(IDS % 5 > 0, -100)
    sanity = sanity_of(model, {"input_ids": IDS, "labels": tags})
    assert kinds(sanity) == ["constant"]
    assert sanity.value == pytest.approx(model(IDS, labels=tags).loss.item(), 1e-4)


def test_spans_against_a_guess_among_the_real_positions():
    def rows(pick):
        outputs = [model(ids[None]) for ids in tiny.token_rows([9, 6, 12] * 4)]
        return [
            {
                "input_ids": ids[None],
                "start_positions": pick(output.start_logits, 1),
                "end_positions": pick(output.end_logits, 1),
            }
            for ids, output in zip(tiny.token_rows([9, 6, 12] * 4), outputs, strict=True)
        ]

    model = bert("QuestionAnswering")
    assert kinds(sanity_of(model, rows(torch.argmax))) == []
    sanity = sanity_of(model, wrong := rows(torch.argmin))
    assert kinds(sanity) == ["chance"] and sanity.chance == pytest.approx(np.log([9, 6, 12]).mean())
    assert sanity.value == pytest.approx(np.mean([model(**row).loss for row in wrong]), 1e-5)


def test_one_logit_as_a_yes_or_no_and_as_a_number():
    model = bert("SequenceClassification", num_labels=1)
    logits = decisive(model)[:, 0]
    assert kinds(sanity_of(model, (IDS, (logits > 0).float()))) == []
    sanity = sanity_of(model, (IDS, wrong := (logits < 0).float()))
    assert kinds(sanity) == ["chance", "swapped"]
    loss = functional.binary_cross_entropy_with_logits(logits, wrong)
    assert sanity.value == pytest.approx(loss.item(), 1e-5)
    assert kinds(sanity_of(model, (IDS, logits + 0.5))) == []
    sanity = sanity_of(model, (IDS, logits / 5))
    assert kinds(sanity) == ["constant"]
    assert sanity.constant == pytest.approx((logits / 5).var(correction=0).item(), 1e-5)
    assert sanity_of(model, IDS) is None


def test_a_language_model_on_its_own_text_and_on_noise():
    model, own = tiny.uneven(), IDS[:8, :1]
    for _ in range(12):
        own = torch.cat([own, model(own)[:, -1:].argmax(2)], 1)
    assert kinds(sanity_of(model, own)) == []
    found = hg.ablate(model, IDS, heads="L0H0").ablation
    assert kinds(found.sanity) == ["chance"]
    assert found.sanity.value == pytest.approx(found.baseline, 1e-5)
    assert found.sanity.chance == pytest.approx(np.log(tiny.VOCAB))


def test_token_frequencies_beat_a_model_that_ignores_its_context_and_no_other():
    shares = 1 / np.arange(1, 201) ** 1.5
    target = np.random.default_rng(0).choice(200, 4000, p=shares / shares.sum())
    guessed = guessing.frequency_losses(target, np.full(4000, 200))
    assert guessed.mean() == pytest.approx(stats.entropy(shares), abs=0.1)
    few = guessing.frequency_losses(np.arange(12), np.full(12, 200))
    assert few.min() > np.log(200)  # The sample's own entropy is only log 12.
    vague = np.tile(np.log(shares) / 2, (4000, 1))
    assert kinds(language.judge_text(predictions(vague, target))) == ["constant"]
    repeated = np.arange(400) % 4
    modest = language.judge_text(predictions(np.eye(200)[repeated] * 3, repeated))
    assert modest.value > modest.constant and kinds(modest) == []


def test_the_check_reads_a_bounded_sample():
    ids = torch.randint(5, tiny.VOCAB, (600, 3), generator=torch.Generator().manual_seed(0))
    assert sanity_of(tiny.uneven(), ids).n_examples == 256


@pytest.fixture(scope="module")
def speller():
    """A model over single characters that follows a with b, b with a space, and that with c."""
    letters = {letter: i for i, letter in enumerate("? abcdefghijklm")}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    inner.decoder = tokenizers.decoders.Fuse()
    model = tiny.sharpen(tiny.HomeMade((3,))).requires_grad_(False)
    model.tokens.weight[:15] = 100 * torch.eye(15, 20)
    model.readout.weight.zero_()
    for before, after in ("ab", "b ", " c"):
        model.readout.weight[letters[after], letters[before]] = 3
    return hg.attach(model, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=inner))


def prompts(ending, answer, **more):
    return [{"prompt": start + ending, "answer": answer, **more} for start in "cdefghijklm?"]


def test_whole_answers_are_counted_and_the_usual_mistake_is_named(speller):
    wrong = hg.ablate(speller, prompts("b", "d"), heads="L0H0")  # The space is right each time.
    assert (
        repr(wrong)
        .splitlines()[1]
        .startswith("The intact model is right on 0 of 12 rows, and on 12 it says 'c' instead.")
    )
    mixed = hg.ablate(speller, prompts("b", "c")[:9] + prompts("b", "d")[9:], heads="L0H0")
    assert kinds(mixed.ablation.sanity) == [] and "whole answer on 9 of 12" in repr(mixed)
    assert kinds(sanity_of(speller, prompts("b", "d")[:2])) == []


@pytest.mark.parametrize(
    ("ending", "answer", "space", "advice"),
    [("a", "b", False, "pass space=False"), ("b", "c", True, "leave out space=False")],
)
def test_a_wrong_space_before_the_answer_is_noticed(speller, ending, answer, space, advice):
    assert kinds(sanity_of(speller, prompts(ending, answer), space=space)) == []
    sanity = sanity_of(speller, prompts(ending, answer), space=not space)
    assert kinds(sanity) == ["spacing", "answers"] and advice in sanity.doubts[0].advice


def test_answer_and_distractor_exchanged(speller):
    assert kinds(sanity_of(speller, prompts("b", "c", distractor="d"))) == []
    found = hg.ablate(speller, prompts("b", "d", distractor="c"), heads="L0H0").ablation
    assert kinds(found.sanity) == ["chance"]
    assert found.sanity.value == pytest.approx(found.baseline, 1e-5)


def test_a_doubt_is_among_the_notes_of_the_run_and_is_shown_once(speller):
    results = hg.ablate(speller, prompts("a", "b"), heads="L0H0")
    assert any("pass space=False" in note for note in results.run.notes)
    assert not any("pass space=False" in note for note in notes(results))
