"""A user's program, written against release 0.2.0. It must never need a change.

Its numbers are those that a plain forward pass with hooks would also give. What a method chooses or
estimates, such as the heads that pruning takes, is free to improve and is not among them.
"""

import numpy as np
import torch
from released.program_0_1_0 import filled
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import headgauge as hg

WORDS = ["<end>", *(f"w{number}" for number in range(1, 61))]


def word_tokenizer():
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def task_rows():
    def text(ids):
        return " ".join(WORDS[i] for i in ids)

    draws = np.random.default_rng(3).permuted(np.tile(np.arange(1, 61), (8, 1)), axis=1)
    return [
        {
            "prompt": text(row[:5]),
            "counterfactual": text([row[0], *row[5:7], *row[3:5]]),
            "answer": WORDS[row[7]],
            "distractor": WORDS[row[8]],
        }
        for row in draws
    ]


def run():
    """Its results by name, and the numbers that it would print."""
    shape = {"vocab_size": 61, "n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 64}
    model = filled(GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)))
    attached = hg.attach(model, tokenizer=word_tokenizer())
    ids = np.random.default_rng(1).integers(1, 61, size=(40, 16))
    first_row = torch.from_numpy(ids[:1])
    for step, factor in ((1, 0.5), (2, 1.0)):
        state = {name: factor * weight for name, weight in model.state_dict().items()}
        torch.save(state, f"step-{step}.pt")

    _, listed = hg.prune(model, ids, heads="L0H1,L1H2", refit=False, eval_data=ids[:4], save="two")
    results = {
        "explain": hg.explain(attached, "L1H0", ids[:6], examples=2),
        "explain a prompt": hg.explain(attached, "L0H2", prompt="w3 w9 w4 w3 w9"),
        "trace": hg.trace(attached, task_rows(), edges=100),
        "track": hg.track(model, "step-*.pt", ids[:4], skip_probe=True),
        "exact": hg.ablate(model, ids, exact=6),
        "listed": listed,
        "neurons": hg.prune(model, ids, fraction=0.34, mlp_fraction=0.5, eval_data=ids[:4])[1],
        "stock": hg.prune(model, ids, mlp_fraction=0.25, stock=True, save="stock")[1],
        "compare": hg.compare(model, hg.regauge(model, kind="permutation")[0], ids[:4]),
    }
    edits = {"L0H0": 0.5, "L1H1": torch.ones(8), "L1H2": lambda z: z.flip(-1)}
    with torch.no_grad():
        with hg.edit(model, edits):
            edited = model(first_row).logits[0, -1, :4]
        pruned = hg.load("two")(first_row).logits[0, -1, :4]
    head = hg.record(model, ids[:2], heads="L1H1")["L1H1"]
    circuit, explanation = results["trace"].circuit, results["explain"].explanations["L1H0"]
    edges = {(edge.source, edge.target, edge.input): edge.delta for edge in circuit.edges}
    chosen_edges = [("embed", "L0H1", "v"), ("L0H2", "L1H0", "k"), ("L1H1", "output", None)]
    numbers = {
        "worst passages": [
            value
            for one in explanation.examples
            for value in (one.example, one.position, one.delta)
        ],
        "pattern": results["explain a prompt"].explanations["L0H2"].prompts[0].pattern[-1].tolist(),
        "ends": [circuit.baseline, circuit.counterfactual, circuit.total_edges],
        "direct": circuit.direct[1].tolist(),
        "by position": circuit.by_position[0][1].tolist(),
        "edges": [edges[edge] for edge in chosen_edges],
        "last step": results["track"].ablation.delta[1].tolist(),
        "baseline": results["exact"].ablation.baseline,
        "listed": [listed.pruning.before.loss, listed.pruning.after.loss, *pruned.tolist()],
        "sizes": [results[name].pruning.after.parameters for name in ("neurons", "stock")],
        "edited": edited.tolist(),
        "recorded": [*head.z[1, 5, :3].tolist(), *head.output[1, 5, :3].tolist()],
    }
    return results, numbers
