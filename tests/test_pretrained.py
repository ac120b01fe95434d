"""Trained weights bring what random ones lack: huge activations, sharp attention, known heads."""

from contextlib import ExitStack, contextmanager

import numpy as np
import oracle
import pytest
import torch
import transformers
from circuits import by_hand
from torch.nn import functional

import headgauge as hg
from headgauge.data.text import SAMPLE

NAME, D_HEAD = "EleutherAI/pythia-70m", 64
TEXTS = [
    "The keeper of the lighthouse wrote to his sister every week, and every week his sister "
    "wrote back to the keeper of the lighthouse.",
    "The keeper of the garden planted beans in May, because the ground was too cold in April.",
    "Water boils at a lower temperature on a mountain than it does by the sea.",
]


@pytest.fixture(scope="module")
def pythia():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            NAME, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError as error:
        pytest.skip(f"{NAME} is not in the cache and cannot be downloaded: {error}")
    return hg.attach(model.eval(), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def examples(pythia):
    return [{"input_ids": torch.tensor([ids])} for ids in pythia.spec.tokenizer(TEXTS).input_ids]


@contextmanager
def zeroed(model, heads):
    """Zeroes each (layer, head) with a plain hook."""
    with ExitStack() as stack:
        for layer, head in heads:
            keep = torch.arange(model.config.hidden_size) // D_HEAD != head
            projection = model.gpt_neox.layers[layer].attention.dense
            hook = projection.register_forward_pre_hook(lambda _, args, keep=keep: args[0] * keep)
            stack.enter_context(hook)
        yield


def test_the_sweep_equals_a_hook_on_real_text(pythia, examples):
    model, heads = pythia.module, [(0, 5), (2, 1), (3, 6), (5, 0)]
    ablation = hg.ablate(pythia, examples, heads=[f"L{i}H{h}" for i, h in heads]).ablation
    intact = oracle.loss(model, examples, "causal")
    assert ablation.baseline == pytest.approx(intact, abs=1e-3) and 2 < intact < 5
    assert ablation.runner.startswith("resumed")
    for layer, head in heads:
        with zeroed(model, [(layer, head)]):
            damage = oracle.loss(model, examples, "causal") - intact
        assert ablation.delta[layer][head] == pytest.approx(damage, abs=1e-3)
        assert abs(damage) > 1e-2


@torch.no_grad()
def test_the_probes_name_the_induction_and_previous_token_heads(pythia, examples):
    run = torch.randint(1000, 10_000, (4, 24), generator=torch.Generator().manual_seed(0))
    output = pythia.module.gpt_neox(
        functional.pad(run.repeat(1, 2), (1, 0)), output_attentions=True
    )
    patterns = torch.stack(output.attentions).mean(1)

    def looking_back(distance, share):
        """The heads that give that share of their attention so far back, on the second showing."""
        shares = patterns.diagonal(-distance, 2, 3)[..., -24:].mean(2)
        return {f"L{layer}H{head}" for layer, head in (shares > share).nonzero().tolist()}

    plain = examples[0]["input_ids"][:, :4]
    results = hg.probe(pythia, "dup", data=plain, probe_batches=1, batch_size=1)
    # The probe draws other tokens, so a head near the threshold of a half may fall either way.
    induction, previous = set(results.roles.induction), set(results.roles.previous_token)
    assert {"L3H1", "L3H5", "L3H6"} <= looking_back(23, 0.7) <= induction <= looking_back(23, 0.3)
    assert {"L2H1"} <= looking_back(1, 0.7) <= previous <= looking_back(1, 0.3)
    together = results.role_evidence["induction"].joint
    assert together.delta > max(together.controls) and together.delta > 1


@torch.no_grad()
def test_a_regauged_model_keeps_its_predictions(pythia, examples):
    gauged, _ = hg.regauge(pythia, kind=["value", "permutation"])
    before, after = (m(**examples[0]).logits.log_softmax(2) for m in (pythia.module, gauged))
    torch.testing.assert_close(after, before, atol=0.02, rtol=0)
    for old, new in zip(pythia.module.gpt_neox.layers, gauged.gpt_neox.layers, strict=True):
        # No reordering of the heads changes the singular values of W_O.
        spectra = (torch.linalg.svdvals(block.attention.dense.weight) for block in (new, old))
        assert oracle.distance(*spectra) > 0.1


@torch.no_grad()
def test_an_induction_head_is_explained_by_what_it_copies(pythia, examples):
    model = pythia.module
    explanation = hg.explain(pythia, "L3H6", examples, examples=3).explanations["L3H6"]

    def losses(ids):
        return functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")

    damages = {}
    for number, example in enumerate(examples):
        with zeroed(model, [(3, 6)]):
            ablated = losses(example["input_ids"])
        for position, damage in enumerate(ablated - losses(example["input_ids"])):
            damages[number, position] = float(damage)
    worst = sorted(damages, key=damages.get, reverse=True)[:3]
    assert [(passage.example, passage.position) for passage in explanation.examples] == worst
    for passage, prediction in zip(explanation.examples, worst, strict=True):
        assert passage.delta == pytest.approx(damages[prediction], abs=0.01)
    assert explanation.hurts[0].delta == pytest.approx(min(damages.values()), abs=0.01)

    passage = explanation.examples[0]
    ids = examples[passage.example]["input_ids"]
    pattern = model.gpt_neox(ids, output_attentions=True).attentions[3][0, 6]
    shown = pattern[passage.position, passage.start : passage.position + 1]
    np.testing.assert_allclose(passage.attention, shown, atol=0.01)
    # It looks at what followed the present token before, and makes that more likely.
    assert ids[0, passage.source - 1] == ids[0, passage.position]
    assert passage.source_token == passage.target == passage.promotes[0]


def copying_task():
    """Rows in which a pair of words comes again. The counterfactual had another word follow it."""
    lines = (
        "river glass horse piano",
        "window sugar doctor cloud",
        "garden metal coffee tiger",
        "paper winter engine lemon",
    )
    return [
        {
            "prompt": f"The {first} {second} {answer} and {first} {second}",
            "counterfactual": f"The {first} {second} {distractor} and {first} {second}",
            "answer": answer,
            "distractor": distractor,
        }
        for first, second, answer, distractor in map(str.split, lines)
    ]


@torch.no_grad()
def test_a_trace_of_copying_equals_hooks_and_finds_an_induction_head(pythia):
    model, tokenizer, rows = pythia.module, pythia.spec.tokenizer, copying_task()
    circuit = hg.trace(pythia, rows[:2], eval_data=rows[2:], edges=12, steps=40).circuit

    def column(key, prefix):
        """The ids of the two rows that rank the edges."""
        return torch.tensor([tokenizer.encode(prefix + row[key]) for row in rows[:2]])

    prompts, counterfactuals = (
        column(k, tokenizer.bos_token) for k in ("prompt", "counterfactual")
    )

    def lead(logits):
        last = logits[:, -1]
        answers, distractors = column("answer", " "), column("distractor", " ")
        return float((last.gather(1, answers) - last.gather(1, distractors)).mean())

    baseline = lead(model(prompts).logits)
    assert circuit.baseline == pytest.approx(baseline, abs=0.01)
    assert circuit.counterfactual == pytest.approx(lead(model(counterfactuals).logits), abs=0.01)
    assert circuit.counterfactual < -1 and baseline > 1
    shares = np.sum(circuit.direct) + sum(circuit.direct_other.values())
    assert shares == pytest.approx(baseline, abs=0.01)

    at_last_token = np.array(circuit.by_position)[..., -1]
    layer, head = np.unravel_index(at_last_token.argmax(), at_last_token.shape)
    name = f"L{layer}H{head}"
    pattern = model.gpt_neox(prompts, output_attentions=True).attentions[layer][:, head]
    # Apart from the first position, where heads rest, the last token looks most at the answer.
    sources = 1 + pattern[:, -1, 1:].argmax(1, keepdim=True)
    assert prompts.gather(1, sources).equal(column("answer", " "))
    projection, inputs = model.gpt_neox.layers[layer].attention.dense, []
    with projection.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        model(counterfactuals)
    patch = torch.zeros_like(inputs[0], dtype=torch.bool)
    patch[:, -1, head * D_HEAD : (head + 1) * D_HEAD] = True
    with projection.register_forward_pre_hook(lambda _, args: inputs[0].where(patch, args[0])):
        damage = baseline - lead(model(prompts).logits)
    assert at_last_token[layer, head] == pytest.approx(damage, abs=0.01) and damage > 1

    edge = next(edge for edge in circuit.edges if (edge.source, edge.target) == (name, "output"))
    before, after = (
        by_hand.written(pythia, layer, head, ids) for ids in (prompts, counterfactuals)
    )
    final_norm = model.gpt_neox.final_layer_norm
    with final_norm.register_forward_pre_hook(lambda _, args: args[0] + after - before):
        damage = baseline - lead(model(prompts).logits)
    assert edge.delta == pytest.approx(damage, abs=0.01)
    assert edge.estimate == pytest.approx(damage, rel=0.25)
    largest = circuit.faithfulness[-1]
    assert largest.n_edges < circuit.total_edges / 2
    assert largest.recovered == pytest.approx(1, abs=0.15)


def test_a_pruned_model_beats_random_heads_and_reloads_with_its_figures(pythia):
    model = pythia.module
    ids = pythia.spec.tokenizer.encode(SAMPLE.read_text(encoding="utf-8"))
    windows = torch.tensor(ids[: 21 * 64]).view(21, 64)
    calibration, evaluation = windows[:18], [{"input_ids": row[None]} for row in windows[18:]]
    _, results = hg.prune(
        pythia, calibration, fraction=0.25, eval_data=evaluation, latency_shape=(1, 8), save="small"
    )
    pruning = results.pruning
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("small", trust_remote_code=True)
    intact_loss, pruned_loss = (oracle.loss(m, evaluation, "causal") for m in (model, reloaded))
    assert pruning.before.loss == pytest.approx(intact_loss, abs=1e-3)
    assert pruning.after.loss == pytest.approx(pruned_loss, abs=1e-3)

    n_before, n_after = (sum(map(torch.numel, m.parameters())) for m in (model, reloaded))
    in_one_head = 4 * D_HEAD * model.config.hidden_size + 3 * D_HEAD
    assert len(pruning.removed) == 12
    assert pruning.after.parameters == n_after == n_before - 12 * in_one_head

    random = np.random.default_rng(0)
    for _ in range(3):
        with zeroed(model, [divmod(int(i), 8) for i in random.permutation(48)[:12]]):
            random_loss = oracle.loss(model, evaluation, "causal")
        assert pruned_loss - intact_loss < (random_loss - intact_loss) / 2
