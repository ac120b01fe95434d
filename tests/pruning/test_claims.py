"""What a pruning run says of its budget, of the intact model and of its data is true."""

import tiny
import torch

import headgauge as hg


def test_a_budget_of_accuracy_counts_whole_answers(make_tokenizer):
    model, tokenizer = tiny.build("gpt2"), make_tokenizer()
    ids = torch.stack(tiny.token_rows([6] * 30))
    ids = torch.cat([torch.ones(30, 1, dtype=torch.long), ids.clamp_min(12)], 1)
    with torch.no_grad():
        model.lm_head.weight[:12] = 0  # So that it answers in ordinary words.
        for _ in range(3):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
    rows = [{"prompt": tokenizer.decode(r[1:7]), "answer": tokenizer.decode(r[7:])} for r in ids]
    _, results = hg.prune(model, rows, tokenizer=tokenizer, metric="accuracy", fraction=0.25)
    assert results.pruning.curve[0].loss == results.pruning.before.loss == 1


def test_a_model_that_is_no_better_than_chance_is_said_to_be(folders):
    rows = [{"text": "the good " * (2 + i % 20), "label": i % 3} for i in range(60)]
    kinds = [doubt.kind for doubt in hg.ablate(folders["distilbert"], rows).ablation.sanity.doubts]
    _, results = hg.prune(folders["distilbert"], rows, fraction=0.25)
    assert kinds and [doubt.kind for doubt in results.pruning.doubts] == kinds
    assert results.pruning.doubts[0].finding in repr(results)


def test_neurons_are_calibrated_on_text_as_long_as_the_model_takes():
    model, lengths = tiny.build("gpt2", max_position_embeddings=600, num_hidden_layers=1), set()
    model.transformer.h[0].register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    stream = torch.cat(tiny.token_rows([40_000]))
    _, results = hg.prune(model, stream, mlp_fraction=0.25, refit=False)
    assert max(lengths) == 600 and "longer inputs" not in " ".join(results.run.notes)
