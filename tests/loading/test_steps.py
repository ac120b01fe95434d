"""A checkpoint's step is read, and a doubt about it is refused. Keys may have a prefix."""

import pytest
import tiny
import torch

import headgauge as hg
from headgauge.models.loading.steps import read_steps, stored_counts

IDS = torch.stack(tiny.token_rows([9] * 4))


def steps_of(*names):
    return list(read_steps({name: {} for name in names})[0].values())


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["net_epoch_1_loss_3.6200.pt", "net_epoch_2_loss_3.1000.pt"], [1, 2]),
        (["epoch=0-step=50.ckpt", "epoch=1-step=100.ckpt"], [50, 100]),
        (["gpt2_124M_500.pt", "gpt2_124M_5k.pt"], [500, 5000]),
        (["run7/checkpoint-10/model.safetensors", "run7/checkpoint-9/model.safetensors"], [10, 9]),
        (["seed3_200_steps_acc91.pt", "seed3_400_steps_acc88.pt"], [200, 400]),
        (["step_500.pt", "step_1_000.pt"], [500, 1000]),
        (["ep0-ba10000-rank0.pt", "ep0-ba20000-rank0.pt"], [10000, 20000]),
        (["net_loss_3_62.pt", "net_loss_3_10.pt"], []),
    ],
)
def test_the_step_in_a_name(names, steps):
    assert steps_of(*names) == steps


@pytest.mark.parametrize(
    "names", [["a_1_20.pt", "a_2_10.pt"], ["epoch1_step90.pt", "epoch2_step10.pt"]]
)
def test_names_that_leave_a_doubt_are_refused(names):
    with pytest.raises(hg.HeadgaugeError, match="give the steps yourself"):
        steps_of(*names)


@pytest.mark.parametrize("key", ["iter_num", "global_step"])
def test_micro_batches_are_not_steps(key):
    def saved(n_updates):
        optimiser = {"state": {0: {"step": torch.tensor(n_updates)}}, "param_groups": []}
        return stored_counts({"meta": {key: 4 * n_updates}, "optimizer": optimiser})

    assert read_steps({"a.pt": saved(10), "b.pt": saved(20)})[0] == {"a.pt": 10, "b.pt": 20}


def loss(model):
    return model(IDS, labels=IDS).loss.item()


@pytest.mark.parametrize("by_name", [False, True])
def test_given_steps_wrapped_keys_and_untied_weights(by_name):
    tied = tiny.build("llama", tie_word_embeddings=True)
    tied.save_pretrained("tied")
    trained = [tiny.build("llama", seed, tie_word_embeddings=False) for seed in (1, 2)]
    for name, model in zip(("best", "last"), trained, strict=True):
        state = {f"net._orig_mod.{key}": tensor for key, tensor in model.state_dict().items()}
        torch.save({"state_dict": state | {"metric.total": torch.zeros(1)}}, f"{name}.ckpt")
    checkpoints = {70: "last.ckpt", 30: "best.ckpt"}
    series = hg.track("tied" if by_name else tied, checkpoints, IDS, skip_probe=True).series
    assert series.steps == (30, 70)
    assert series.baseline == pytest.approx([*map(loss, trained)], abs=1e-4)


def test_a_module_is_filled_from_the_folders_that_it_saved():
    models = [tiny.build("gpt_neox", seed) for seed in (1, 2)]
    for step, model in enumerate(models, 1):
        model.save_pretrained(f"step-{step}")
    series = hg.track(tiny.build("gpt_neox"), "step-*", IDS, skip_probe=True).series
    assert series.baseline == pytest.approx([*map(loss, models)], abs=1e-4)


def test_an_adapters_own_states_fit_it_and_its_folders_fit_no_other_base():
    peft = pytest.importorskip("peft")
    for seed in (0, 1):
        tiny.build("llama", seed).save_pretrained(f"base{seed}")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(hg.load("base0"), settings).eval()
    torch.save(model.state_dict(), "step1.pt")
    series = hg.track(model, "step1.pt", IDS, skip_probe=True).series
    assert series.baseline == pytest.approx([loss(model)], abs=1e-4)
    model.save_pretrained("run/checkpoint-1")
    with pytest.raises(hg.HeadgaugeError, match="and not for base1"):
        hg.track("base1", "run/checkpoint-*", IDS)
