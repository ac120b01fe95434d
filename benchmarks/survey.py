"""Attach to a tiny random model of every causal language model type that transformers has.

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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import headgauge as hg
from headgauge.errors import first_line
from headgauge.models.hooking.tracing import SoftmaxWatch

IDS = torch.randint(10, 100, (1, 11), generator=torch.Generator().manual_seed(0))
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
OTHERS = {  # Among them, what gives a hybrid of four layers one with attention.
    "is_decoder": True,
    "attn_layer_indices": [1],
    "attn_layer_offset": 1,
    "attn_layer_period": 2,
    "attention_types": [[["global", "local"], 2]],
    "n_shared_experts": 1,
    "mamba_chunk_size": 8,
}


def small_settings(config):
    stored = vars(config)
    found = {name: n for n, names in SIZES.items() for name in names.split() if name in stored}
    if "kv_lora_rank" in found:
        found |= {"num_key_value_heads": 4, "head_dim": 8}
    found |= {name: value for name, value in OTHERS.items() if name in stored}
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            found[name] = small_settings(part) | {"model_type": part.model_type}
    return found


def build(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**small_settings(config_class()))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > 3e7:
        raise MemoryError("still large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        weight.normal_(std=0.15) if weight.ndim > 1 else weight.add_(0.1 * torch.randn_like(weight))
    with SoftmaxWatch() as softmaxes:
        if not model(input_ids=IDS, use_cache=False).logits.isfinite().all():
            raise FloatingPointError("not finite")
    return model, softmaxes.was_called


def fault(model, attached):
    def logits(m):
        return m(input_ids=IDS, use_cache=False).logits[0].log_softmax(-1)

    config = model.config.get_text_config()
    stated = {
        n
        for name, n in vars(config).items()
        if name.endswith(("heads", "n_head")) and type(n) is int
    }
    if hasattr(attached.sites[0].attention, "lambda_q1"):  # Two softmaxes make one head there.
        stated = {n // 2 for n in stated}
    if stated and not {layer.n_heads for layer in attached.layers} <= stated:
        return f"{attached.layers[0].n_heads} heads, and the config says {stated}"
    site, before = attached.sites[0], logits(model)
    if site.out and site.value_gauge != "none":
        error = (logits(hg.regauge(attached)[0]) - before).abs().max()
        if not error < 1e-2:
            return f"a gauge changes the logits by {error:.1g}"
    found = hg.ablate(attached, IDS, heads=f"{site.name}H1", metric="kl").ablation.delta[0][1]
    if site.out and site.tap_module is site.out.module:
        weight = site.out.module.weight
        (weight.T if site.out.transposed else weight)[:, site.d_head : 2 * site.d_head] = 0
        scored = slice(-1) if attached.spec.task.name == "causal" else slice(None)
        expected = (before.exp() * (before - logits(model))).sum(1)[scored].mean()
        if not abs(found - expected) < 1e-5 + 1e-3 * expected:
            return f"an ablation gives {found:.3g}, not {expected:.3g}"
    return None


def verdict(model_type):
    try:
        model, has_softmax = build(model_type)
    except Exception:
        return "cannot be built tiny", ""
    if not has_softmax:
        return "no softmax attention when tiny", ""
    try:
        attached = hg.attach(model)
        wrong = fault(model, attached)
    except hg.HeadgaugeError as error:
        return "refused", first_line(error)
    except Exception as error:
        return "crashed", repr(error)[:200]
    return ("wrong", wrong) if wrong else (f"attached, {attached.layout.split()[0].strip(',')}", "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    outcomes = defaultdict(list)
    for name in sys.argv[1:] or CLASSES:
        outcome, reason = verdict(name)
        outcomes[outcome].append(name)
        print(name, outcome, reason, sep="\t", flush=True)
    print(conditions())
    for outcome, names in outcomes.items():
        print(f"{outcome} ({len(names)}): {', '.join(names)}")
