"""Attaches to a tiny random model of every causal language model type that transformers has.

A type counts if it can be built tiny, runs, and computes softmax attention. Each layout
that is found is checked by another route: on the whole model, ablating a head must equal zeroing
its rows of W_O, a value gauge must keep the logits, and head counts must be the config's.

    python benchmarks/survey.py [TYPE ...]
"""

import copy
import sys
import warnings
from collections import defaultdict

import torch
import transformers
from common import conditions
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headgauge as hg
from headgauge.errors import first_line
from headgauge.models.hooking.tracing import SoftmaxWatch

IDS = torch.randint(10, 100, (1, 11), generator=torch.Generator().manual_seed(0))
# Each size, and the names under which configs state something that gets this size.
SIZES = {
    64: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size word_embed_proj_dim",
    48: "intermediate_size n_inner ffn_dim d_ff dff d_inner ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size lru_width",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads swa_num_attention_heads num_hidden_layers n_layer n_layers "
    "num_layers decoder_layers "
    "encoder_layers num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "linear_num_key_heads linear_num_value_heads num_key_value_heads "
    "swa_num_key_value_heads num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace",
    16: "head_dim swa_head_dim kv_lora_rank q_lora_rank v_head_dim "
    "hidden_size_per_layer_input global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state linear_key_head_dim "
    "linear_value_head_dim",
    128: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id num_kv_shared_layers",
}
# Among these are the settings that give a hybrid of four layers one with attention.
OTHER_SETTINGS = {
    "is_decoder": True,
    "attn_layer_indices": [1],
    "attn_layer_offset": 1,
    "attn_layer_period": 2,
    "attention_types": [[["global", "local"], 2]],
    "n_shared_experts": 1,
    "mamba_chunk_size": 8,
}
MOST_PARAMETERS = 30_000_000


def tiny_settings(config):
    """Returns the arguments that make a tiny config of the same class as `config`."""
    fields = vars(config)
    settings = {}
    for size, names in SIZES.items():
        settings |= {name: size for name in names.split() if name in fields}
    if "kv_lora_rank" in settings:  # Latent attention has no grouped queries.
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    settings |= {name: value for name, value in OTHER_SETTINGS.items() if name in fields}
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if sub_config:
            settings[name] = tiny_settings(sub_config) | {"model_type": sub_config.model_type}
    return settings


def build(model_type):
    """Returns a tiny model with large random weights, and whether it computes a softmax."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**tiny_settings(config_class()))
    with torch.device("meta"):
        without_weights = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if without_weights.num_parameters() > MOST_PARAMETERS:
        raise MemoryError("The model is still large.")
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in module.parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.15)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    with SoftmaxWatch() as softmaxes:
        logits = module(input_ids=IDS, use_cache=False).logits
    if not logits.isfinite().all():
        raise FloatingPointError("The logits are not finite.")
    return module, softmaxes.was_called


def log_probabilities(module):
    return module(input_ids=IDS, use_cache=False).logits[0].log_softmax(-1)


def fault_in_head_count(module, model):
    """Says how the numbers of heads differ from the config's, or returns None."""
    stated_counts = {
        value
        for name, value in vars(module.config.get_text_config()).items()
        if name.endswith(("heads", "n_head")) and type(value) is int
    }
    if hasattr(model.sites[0].attention, "lambda_q1"):  # Two softmaxes make one head there.
        stated_counts = {count // 2 for count in stated_counts}
    if stated_counts and not {layer.n_heads for layer in model.layers} <= stated_counts:
        return f"{model.layers[0].n_heads} heads, and the config says {stated_counts}"
    return None


def fault_in_gauge(module, model):
    """Says how far a value gauge moves the output, or returns None if that is only rounding."""
    site = model.sites[0]
    if not site.out or site.value_gauge == "none":
        return None
    gauged, _ = hg.regauge(model)
    error = (log_probabilities(gauged) - log_probabilities(module)).abs().max()
    return None if error < 1e-2 else f"a gauge changes the logits by {error:.1g}"


def fault_in_ablation(module, model):
    """Says how ablating a head differs from zeroing its rows of W_O, which spoils `module`."""
    site = model.sites[0]
    damage = hg.ablate(model, IDS, heads=f"{site.name}H1", metric="kl").ablation.delta[0][1]
    if not site.out or site.tap_module is not site.out.module:
        return None
    intact = log_probabilities(module)
    weight = site.out.module.weight.T if site.out.transposed else site.out.module.weight
    weight[:, site.d_head : 2 * site.d_head] = 0
    kl_by_position = (intact.exp() * (intact - log_probabilities(module))).sum(1)
    expected = (kl_by_position[:-1] if model.spec.task.causal else kl_by_position).mean()
    if abs(damage - expected) < 1e-5 + 1e-3 * expected:
        return None
    return f"an ablation gives {damage:.3g}, not {expected:.3g}"


def verdict(model_type):
    """Returns the outcome for one type of model, and the reason if it is a bad one."""
    try:
        module, has_softmax = build(model_type)
    except Exception:
        return "cannot be built tiny", ""
    if not has_softmax:
        return "no softmax attention when tiny", ""
    try:
        model = hg.attach(module)
        for check in (fault_in_head_count, fault_in_gauge, fault_in_ablation):
            fault = check(module, model)
            if fault:
                return "wrong", fault
    except hg.HeadgaugeError as error:
        return "refused", first_line(error)
    except Exception as error:
        return "crashed", repr(error)[:200]
    source_of_layout = model.layout.split()[0].strip(",")
    return f"attached, {source_of_layout}", ""


def main():
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    types_by_outcome = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome, reason = verdict(model_type)
        types_by_outcome[outcome].append(model_type)
        print(model_type, outcome, reason, sep="\t", flush=True)
    print(conditions())
    for outcome, model_types in types_by_outcome.items():
        print(f"{outcome} ({len(model_types)}): {', '.join(model_types)}")


if __name__ == "__main__":
    main()
