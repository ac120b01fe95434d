"""A user's program, written against release 0.1.0. It must never need a change."""

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, ViTConfig, ViTForImageClassification

import headgauge as hg


def filled(model):
    """Weights that depend on no library's initialisation."""
    random = np.random.default_rng(0)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(torch.from_numpy(random.normal(gain, 0.25, weight.shape)))
    return model.eval()


def run():
    """Its results by name, and the numbers that it would print."""
    shape = {"vocab_size": 61, "n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 64}
    model = filled(GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)))
    ids = np.random.default_rng(1).integers(61, size=(40, 16))
    sizes = {"hidden_size": 12, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, num_labels=3)
    pictures = torch.from_numpy(np.random.default_rng(2).normal(size=(6, 3, 8, 8))).float()

    def first_logit(output, batch):
        return output[:, 0, 0] + batch.inputs["input_ids"][:, 0] * batch.masks["main"][:, 0]

    attached = hg.attach(model)
    moved, regauged = hg.regauge(model, kind=["value", "permutation"], seed=3)
    cut, pruned = hg.prune(model, ids, fraction=0.34, eval_data=ids[:4], save="cut")
    found = {
        "audit": hg.audit(attached, ids[:6], draws=1, markers={"seven": 7}),
        "weights": hg.measure_weights(model, fold_norms=True, composition=True),
        "flip": hg.flip_gauge(model, kind="value", scale=2.0, draws=1, layers="1"),
        "mean": hg.ablate(model, ids, mode="mean", batches=2, batch_size=3),
        "resample": hg.ablate(model, ids[:4], mode="resample", heads="L0H1,L1H2", together=True),
        "race": hg.ablate(model, ids, top=2, metric="kl", seed=1),
        "custom": hg.ablate(model, ids[:3], metric=first_logit, higher_is_better=True),
        "narrow": hg.ablate(model, ids[:2], dtype="bfloat16"),
        "classifier": hg.ablate(
            filled(ViTForImageClassification(config)), (pictures, torch.arange(6) % 3)
        ),
        "probe": hg.probe(model, ["dup"], data=ids[:2], probe_batches=1, batch_size=2),
        "regauge": regauged,
        "prune": pruned,
        "compare": hg.compare(model, moved),
    }
    stored = hg.read_results(found["audit"].save("audit").parent)
    invariance = hg.check_invariance(model, lambda layer: layer.W_O.norm(dim=(1, 2)), draws=1)
    with torch.no_grad():
        logits = hg.load("cut")(torch.from_numpy(ids[:1])).logits[0, -1, :4]
    numbers = {
        "layers": [[layer.name, layer.n_heads, layer.d_head] for layer in attached.layers],
        "W_O": attached.weights(1).W_O[2, 0, :3].tolist(),
        "baseline": stored.ablation.baseline,
        "top": stored.ablation.top(3),
        "interval": [stored.ablation.low[0][1], stored.ablation.high[0][1]],
        "induction": stored.patterns["induction"][1].tolist(),
        "ov_rank": found["weights"].geometry.ov_rank[0].tolist(),
        "drift": found["flip"].gauge.sweep[0].direction_drift,
        "together": found["resample"].ablation.joint.delta,
        "dup": found["probe"].probes["dup"].delta[1].tolist(),
        "matches": [match.b for match in found["compare"].comparison.matches],
        "removed": list(pruned.pruning.removed),
        "pruned": [pruned.pruning.after.loss, cut.num_parameters(), *logits.tolist()],
        "survives": [invariance["orthogonal"].invariant, invariance["value"].invariant],
    }
    for name in ("audit", "mean", "race", "custom", "classifier"):
        numbers[name] = found[name].to_frame()["delta"].tolist()
    return found, numbers
