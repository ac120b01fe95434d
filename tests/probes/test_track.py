"""Heads over training: a series of checkpoints, and scores from inside a loop."""

import csv
import gc
import json
import weakref
from pathlib import Path

import growing_heads
import numpy as np
import pytest
import slot_model
import tiny
import torch
from probes.test_probes import Planted
from torch.nn import functional

import headgauge as hg
from headgauge.api.auditing import Auditor

IDS = torch.stack(
    [torch.randperm(40, generator=torch.Generator().manual_seed(i))[:9] for i in range(4)]
).repeat(1, 2)
QUICK = {"batches": 1, "batch_size": 3, "seq_len": 12, "skip_probe": True}


def forming(sharpness):
    """The planted induction head, with this share of its queries' size."""
    model = Planted()
    with torch.no_grad():
        model.layers[1].wq.weight *= sharpness
    return model


def test_a_role_is_dated_and_each_step_is_an_audit():
    for step, sharpness in {0: 0, 100: 0.02, 200: 0.11, 1000: 0.2, 1100: 1}.items():
        torch.save(
            {"model": forming(sharpness).state_dict(), "iter_num": step}, f"at-{9999 - step}.pt"
        )
    model = forming(0.5)
    results = hg.track(model, "at-*.pt", IDS, probes="dup", out="out")
    series = results.series
    assert series.steps == (0, 100, 200, 1000, 1100) and model.layers[1].wq.weight.max() == 30
    assert [vars(event) for event in series.events] == [
        {"head": "L0H1", "role": "previous_token", "after_step": None, "by_step": 0},
        {"head": "L1H0", "role": "induction", "after_step": 100, "by_step": 1000},
    ]
    assert "L1H0 becomes an induction head between steps 100 and 1,000." in repr(results)
    alone = hg.audit(forming(0.11), IDS, probes="dup", draws=1)
    assert alone.role_grades["induction"].partly == ("L1H0",) and not alone.roles.induction
    assert "L1H0 is a partly formed induction head" in repr(alone)
    frame = results.to_frame().query("step == 200").drop(columns="step").reset_index(drop=True)
    assert frame[alone.to_frame().columns].equals(alone.to_frame())
    assert series.baseline[2] == alone.ablation.baseline
    assert len([*csv.DictReader(Path("out/heads.csv").read_text().splitlines())]) == 5 * 4
    assert hg.read_results("out").to_dict() == results.to_dict()
    line = results.plot(measure="induction").axes[0].lines[0]
    assert list(line.get_ydata()) == [step[1][0] for step in series.measures["pattern.induction"]]


def test_bad_checkpoints_are_named_and_a_rerun_measures_only_new_ones(folders, monkeypatch):
    measured, measure, held = [], Auditor.measure, []

    def counting(self, job, inputs):
        gc.collect()
        measured.append(sum(model() is not None for model in held))
        held.append(weakref.ref(job.model.module))
        return measure(self, job, inputs)

    def save(name, seed, **changes):
        torch.save(tiny.build("gpt2", seed, **changes).state_dict(), name)

    monkeypatch.setattr(Auditor, "measure", counting)
    for step in (5, 10, 20):
        save(f"run_{step}.pt", step)
    save("run_1.pt", 1, hidden_size=16)
    save("run_best.pt", 1)
    Path("run_20.pt").write_bytes(Path("run_20.pt").read_bytes()[:999])
    first = hg.track(folders["gpt2"], "run_*.pt", out="out", **QUICK).series
    assert first.steps == (5, 10) and {*first.skipped} == {"run_1.pt", "run_20.pt", "run_best.pt"}
    save("run_20.pt", 20)
    save("run_10.pt", 11)
    second = hg.track(folders["gpt2"], "run_*.pt", out="out", **QUICK).series
    assert measured == [0] * 4  # Two the first time and two now, and no earlier model is held.
    assert second.baseline[0] == first.baseline[0] and second.baseline[1] != first.baseline[1]


def test_what_cannot_be_a_series_is_refused_at_once(command):
    for name in ("a_1.pt", "b_1.pt"):
        torch.save({}, name)
    for arguments, message in (
        (("--ckpt", "*_1.pt"), "both of step 1"),
        (("--ckpt", "a_1.pt", "--ckpt", "c_*.pt"), "No file matches c_*.pt"),
        ((), "Name the checkpoints with --ckpt"),
    ):
        status, _, error = command("track", "no/model", *arguments)
        assert status == 2 and message in error


def test_a_trainers_folder(command, make_tokenizer):
    for step in (8, 16):
        tiny.build("gpt2", step).save_pretrained(f"run/checkpoint-{step}")
    Path("run/checkpoint-16/trainer_state.json").write_text(json.dumps({"global_step": 17}))
    make_tokenizer().save_pretrained("run")
    quick = ("--batches", 1, "--seq-len", 12, "--skip-probe")
    status, out, _ = command("track", "run", *quick, "--out", "out")
    alone = hg.ablate("run/checkpoint-8", tokenizer="run", batches=1, seq_len=12).ablation
    series = hg.read_results("out").series
    assert status == 0 and series.steps == (8, 17)
    np.testing.assert_allclose(series.measures["delta"][0], alone.delta, atol=1e-6)
    pasted = out.partition("Next:")[2].split("\n")[2].split()[1:]
    assert command(*pasted, "--batches", 1, "--quiet")[0] == 0


def test_a_model_script(command, monkeypatch):
    monkeypatch.setenv("SMOKE", "1")
    for step in (3, 4):
        torch.save(
            {"model": tiny.sharpen(slot_model.DeltaLM(), step).state_dict(), "step": step},
            f"{step}.pt",
        )
    few = {"batches": 1, "probe_batches": 1}
    series = hg.track(slot_model.__file__, ["4.pt", "3.pt"], **few).series
    alone = hg.audit(slot_model.__file__, ckpt="3.pt", **few)
    np.testing.assert_allclose(series.measures["probe.dup.delta"][0], alone.probes["dup"].delta)


def test_logging_leaves_a_training_run_bit_for_bit():
    def train(logging):
        torch.manual_seed(0)
        model = growing_heads.Model(dropout=0.2)
        optimiser, logs = torch.optim.AdamW(model.parameters(), 1e-2), []
        attached = hg.attach(model) if logging else None
        for _ in range(4):
            ids = growing_heads.rows(4)
            with torch.autocast("cpu", torch.bfloat16):
                if logging:
                    logs.append(hg.probe(attached, data=ids, ablation=False).scalars())
                loss = functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])
            loss.backward()
            if logging:
                hg.probe(model, ablation=False)
            optimiser.step()
            optimiser.zero_grad()
        return model.state_dict(), logs

    (plain, _), (logged, logs) = train(False), train(True)
    assert all(torch.equal(plain[name], logged[name]) for name in plain)
    assert logs[0]["induction/L1H2"] != logs[-1]["induction/L1H2"]
    assert {type(value) for value in logs[0].values()} == {float}


def test_pattern_scores_on_ones_own_data_equal_the_models_attention():
    model = tiny.build("llama", attn_implementation="eager")
    rows = [row % 6 + 5 for row in tiny.token_rows([14, 9, 11])]
    results, paid, even = hg.probe(model, data=rows, ablation=False), [], []
    for ids in rows:
        pattern = model(ids[None], output_attentions=True).attentions[1][0, 3].detach()
        for query in range(len(ids) - 1):
            if after := [key + 1 for key in range(query) if ids[key] == ids[query]]:
                paid.append(pattern[query, after].sum())
                even.append(len(after) / (query + 1))
    grade = results.role_grades["induction"]
    assert results.scalars()["induction/L1H3"] == pytest.approx(np.mean(paid), abs=1e-6)
    assert grade.chance == pytest.approx(np.mean(even)) and results.probes is None
    assert grade.low[1][3] < np.mean(paid) < grade.high[1][3]
