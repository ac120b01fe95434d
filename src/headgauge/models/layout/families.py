"""Holds the table of model families. An entry is a claim, which `attach` proves on every model.

An entry is one `Architecture`, or one for each stack of blocks. Where the layout depends on a
model's settings, it is a function that takes the base model and returns those.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from headgauge.models.architecture import Architecture
from headgauge.models.hooking.patching import submodule

Stacks = tuple[Architecture, ...]


def _separate(blocks: str, attention: str, out: str, **settings: Any) -> Architecture:
    """Returns a layout with a projection each for Q, K and V, by default under the usual names."""
    usual: dict[str, Any] = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "d_head": "head_dim"}
    return Architecture(blocks=blocks, attention=attention, out=out, **(usual | settings))


def _fused(blocks: str, attention: str, qkv: str, out: str, **settings: Any) -> Architecture:
    """Returns a layout with one projection for Q, K and V together."""
    settings = {"d_head": "head_dim"} | settings
    return Architecture(blocks=blocks, attention=attention, qkv=qkv, out=out, **settings)


_LLAMA = _separate("layers", "self_attn", "o_proj", norm="input_layernorm")
_GROUPED = {"fusion": "grouped", "norm": "input_layernorm"}
_BERT = _separate(
    "encoder.layer",
    "attention",
    "output.dense",
    q="self.query",
    k="self.key",
    v="self.value",
    d_head="self.attention_head_size",
)
_TOWER = _separate("encoder.layers", "self_attn", "out_proj", norm="layer_norm1")
_T5 = _separate(
    "encoder.block",
    "layer.0.SelfAttention",
    "o",
    q="q",
    k="k",
    v="v",
    d_head="key_value_proj_dim",
    norm="layer.0.layer_norm",
    stack="enc",
)
_BART = (
    _separate("encoder.layers", "self_attn", "out_proj", stack="enc"),
    _separate("decoder.layers", "self_attn", "out_proj", stack="dec"),
    _separate("decoder.layers", "encoder_attn", "out_proj", stack="cross"),
)
_DISTILBERT = {"q": "q_lin", "k": "k_lin", "v": "v_lin", "d_head": "attention_head_size"}


def _opt(base: Any) -> Stacks:
    norm = "self_attn_layer_norm" if base.config.do_layer_norm_before else None
    return (_separate("decoder.layers", "self_attn", "out_proj", norm=norm),)


def _falcon(base: Any) -> Stacks:
    # Multi-query and per-head rows are the two extremes of the grouped layout.
    entry = _fused("h", "self_attention", "query_key_value", "dense", **_GROUPED)
    if hasattr(base.h[0], "ln_attn"):
        return (replace(entry, norm="ln_attn"),)
    # In a parallel block, the MLP reads the same norm as attention.
    parallel = base.config.parallel_attn or base.config.new_decoder_architecture
    return (replace(entry, norm_readers=("mlp.dense_h_to_4h",) if parallel else ()),)


def _deepseek(base: Any) -> Stacks:
    q = "q_proj" if base.config.q_lora_rank is None else "q_b_proj"
    latent = {"q": q, "k": "kv_b_proj", "v": "kv_b_proj", "d_head": "v_head_dim"}
    return (_separate("layers", "self_attn", "o_proj", fusion="latent", **latent),)


def _dinov2(base: Any) -> Stacks:
    if hasattr(base.encoder.layer[0].attention, "q_proj"):
        return (_separate("encoder.layer", "attention", "o_proj", norm="norm1"),)
    # Older releases of transformers, 5.17 among them, nest the projections as BERT does.
    nested: dict[str, Any] = {"q": "attention.query", "k": "attention.key", "v": "attention.value"}
    return (replace(_BERT, d_head="attention.attention_head_size", norm="norm1", **nested),)


def _timm(base: Any) -> Stacks:
    # A norm may stand between the heads and the output projection.
    inner_norm = submodule(base, "blocks.0.attn.norm")
    tap = None if inner_norm is None or isinstance(inner_norm, nn.Identity) else "norm"
    pre_norm = type(base.blocks[0]).__name__ == "Block"
    return (_fused("blocks", "attn", "qkv", "proj", tap=tap, norm="norm1" if pre_norm else None),)


def _towers(base: Any) -> Stacks:
    def tower(stack: str) -> Architecture:
        return replace(_TOWER, blocks=f"{stack}_model.encoder.layers", stack=stack)

    return tower("text"), tower("vision")


# The keys are the `model_type` of a transformers config, or the class of a timm model.
FAMILIES: dict[str, Architecture | Stacks | Callable[[Any], Stacks]] = {
    "gpt2": _fused("h", "attn", "c_attn", "c_proj", norm="ln_1"),
    "gpt_neox": _fused(
        "layers", "attention", "query_key_value", "dense", d_head="head_size", **_GROUPED
    ),
    "gptj": _separate("h", "attn", "out_proj", norm="ln_1", norm_readers=("mlp.fc_in",)),
    "opt": _opt,
    "bloom": _fused("h", "self_attention", "query_key_value", "dense", **_GROUPED),
    "falcon": _falcon,
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "gpt_oss"), _LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _LLAMA),
    "olmo2": replace(_LLAMA, norm=None),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text"), replace(_LLAMA, fusion="gated")),
    "phi": replace(_LLAMA, out="dense", norm_readers=("mlp.fc1",)),
    "phi3": _fused("layers", "self_attn", "qkv_proj", "o_proj", norm="input_layernorm"),
    "deepseek_v3": _deepseek,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "distilbert": _separate("transformer.layer", "attention", "out_lin", **_DISTILBERT),
    "modernbert": _fused("layers", "attn", "Wqkv", "Wo", norm="attn_norm"),
    "vit": _separate("layers", "attention", "o_proj", norm="layernorm_before"),
    "dinov2": _dinov2,
    **dict.fromkeys(("clip", "siglip"), _towers),
    **dict.fromkeys(("clip_text_model", "clip_vision_model"), _TOWER),
    **dict.fromkeys(("siglip_text_model", "siglip_vision_model"), _TOWER),
    "t5": (
        _T5,
        replace(_T5, blocks="decoder.block", stack="dec"),
        replace(
            _T5,
            blocks="decoder.block",
            attention="layer.1.EncDecAttention",
            norm=None,
            stack="cross",
        ),
    ),
    "bart": _BART,
    "whisper": (
        *(replace(stack, norm="self_attn_layer_norm") for stack in _BART[:2]),
        _BART[2],
    ),
    "timm.VisionTransformer": _timm,
}


@dataclass(frozen=True)
class FamilyEntry:
    """Holds a family's stacks, with their `blocks` given from the root of one particular model."""

    family: str
    stacks: Stacks


def family_of(module: nn.Module) -> str | None:
    """Returns the name under which the table would list `module`, or None if it states none."""
    library = type(module).__module__.partition(".")[0]
    if library == "timm":
        return f"timm.{type(module).__name__}"
    config = getattr(module, "config", None)
    return getattr(config, "pruned_from", None) or getattr(config, "model_type", None)


def look_up(model: nn.Module) -> FamilyEntry | None:
    """Returns the entry for `model`, or for the base or language model that it wraps."""
    for path, module in _modules_that_may_stand_for(model).items():
        family = family_of(module)
        if family is None or family not in FAMILIES:
            continue
        stacks = tuple(
            replace(stack, blocks=f"{path}.{stack.blocks}".lstrip("."))
            for stack in _stacks_in(module, family)
        )
        if stacks:
            return FamilyEntry(family, stacks)
    return None


def _modules_that_may_stand_for(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules, by path and outermost first, whose entry would be that of the model."""
    modules = dict(model.named_modules())
    language_model = next((path for path in modules if path.endswith("language_model")), None)
    if language_model:  # Of a multimodal model, only the language model is audited.
        return {path: m for path, m in modules.items() if path.startswith(language_model)}
    family = family_of(model)
    if family:  # One known part of an unknown whole would leave the other parts out.
        return {path: module for path, module in modules.items() if family_of(module) == family}
    return modules


def _stacks_in(module: nn.Module, family: str) -> list[Architecture]:
    """Returns the stacks of the family's entry whose blocks `module` holds.

    A model with a task head holds none itself, since they are in its base model.
    """
    entry = FAMILIES[family]
    try:
        stacks = entry(module) if callable(entry) else entry
    except AttributeError:  # The function has looked for the blocks.
        return []
    if isinstance(stacks, Architecture):
        stacks = (stacks,)
    return [stack for stack in stacks if submodule(module, str(stack.blocks)) is not None]
