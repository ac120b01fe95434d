"""Loads a model with a PEFT adapter, and runs it through its wrapper where that steers it."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.batch import Inputs
from headgauge.errors import HeadgaugeError
from headgauge.models.attached.capabilities import Capability
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import forward_as
from headgauge.models.loading import hub
from headgauge.models.loading.checkpoint import check_fit
from headgauge.models.loading.source import Source, explained, read_weights
from headgauge.models.loading.task_head import auto_class
from headgauge.tolerances import relative_error, step_tolerance

_AUTO_CLASS_OF = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_STEERED = "This adapter acts differently from input to input, so no fixed weights describe it"


def load_adapted(
    source: Source,
    *,
    dtype: torch.dtype,
    arguments: Mapping[str, Any] | None,
    device_map: str | None,
) -> nn.Module:
    """Loads the adapter in `source` onto the weights beside it, or else the base that it names."""
    if importlib.util.find_spec("peft") is None:
        raise HeadgaugeError(
            f"{source.name} holds an adapter, which needs peft, the extra headgauge[peft]."
        )
    import peft

    with explained(source.name, source.revision):
        settings = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
        files = source.weight_files(("adapter_model.safetensors", "adapter_model.bin"))
        if not files:
            raise HeadgaugeError(f"{source.name} has an adapter's config, and not its weights.")
        stored = read_weights(files, "meta")
        adapter_shapes = {
            key.removeprefix("base_model.model."): tensor.shape for key, tensor in stored.items()
        }
        has_config = bool(source.file("config.json"))
        base_files = source.weight_files() if has_config else []
        # They are read here, since transformers would put the adapter on without its wrapper.
        state = read_weights(base_files, "cpu") if base_files else None
    base = source if base_files else _base_of(source, settings)
    config = hub.load_config(source if has_config else base, arguments)
    _state_task(base, config, settings, adapter_shapes)
    model: Any = hub.load_pretrained(
        base, config, dtype=dtype, state=state, device_map=device_map, adapted=adapter_shapes
    )
    _fit_vocabulary(model, adapter_shapes)
    hub.name_after(model, source)
    vars(model)["headgauge_source"]["base"] = base.from_anywhere()
    with hub.quiet_transformers(), explained(f"the adapter in {source.name}"):
        folder = str(Path(files[0]).parent)
        wrapper = peft.PeftModel.from_pretrained(model, folder, config=settings)
        needed = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    # PEFT only warns, and leaves the adapter as it was initialised.
    check_fit(f"The adapter in {source.name}", missing=needed.keys() - stored.keys())
    return wrapper.eval()


def _base_of(source: Source, settings: Any) -> Source:
    """Returns the source of the base model that the adapter's config names."""
    name = settings.base_model_name_or_path
    remedy = "put the base model's config and weights beside it"
    if not name:
        raise HeadgaugeError(f"The adapter in {source.name} names no base model; {remedy}.")
    try:
        revision = None if Source(name).is_folder else settings.revision
        return Source.pinned(name, revision, trust=source.trust)
    except HeadgaugeError as error:
        raise HeadgaugeError(
            f"{source.name} holds an adapter for {name}. {error} Correct base_model_name_or_path "
            f"in its adapter_config.json, or {remedy}."
        ) from error


def _state_task(
    base: Source, config: Any, settings: Any, adapter_shapes: Mapping[str, torch.Size]
) -> None:
    """Makes `config` state the class that the adapter was trained in."""
    task = getattr(settings.task_type, "value", settings.task_type)
    class_name = (settings.auto_mapping or {}).get("base_model_class")
    if not class_name and task in _AUTO_CLASS_OF:
        with explained(base.name, base.revision):
            task_class = auto_class(base, config, _AUTO_CLASS_OF[task])
        class_name = task_class.__name__ if task_class else None
    # A multimodal model is adapted whole, though PEFT calls its task CAUSAL_LM.
    is_multimodal = (config.architectures or [""])[0].endswith("ForConditionalGeneration")
    if class_name and not (task == "CAUSAL_LM" and is_multimodal):
        config.architectures = [class_name]
    n_classes = next(
        (adapter_shapes[key][0] for key in _CLASSIFIERS if key in adapter_shapes), None
    )
    if n_classes and n_classes != config.num_labels:
        config.num_labels = n_classes


def _fit_vocabulary(model: Any, adapter_shapes: Mapping[str, torch.Size]) -> None:
    """Resizes the embedding to that of an adapter which was trained with added tokens."""
    for path, module in model.named_modules():
        shape = adapter_shapes.get(f"{path}.weight") or adapter_shapes.get(
            f"{path}.base_layer.weight"
        )
        if not shape or not isinstance(module, nn.Embedding):
            continue
        if shape[0] != module.num_embeddings and module is model.get_input_embeddings():
            model.resize_token_embeddings(shape[0], mean_resizing=False)
            return


@dataclass(frozen=True, eq=False)
class _ThroughWrapper:
    """Runs the model as `inner.run` does, but makes each call by way of its PEFT wrapper."""

    wrapper: nn.Module
    inner: Attached

    def __call__(self, inputs: Inputs) -> Tensor:
        module = self.inner.module
        plain_forward = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with forward_as(module, plain_forward), _leaving_no_hooks(module):
                return self.wrapper(*args, **kwargs)

        with forward_as(module, forward):
            return self.inner.run(inputs)

    @contextmanager
    def whole_rows(self) -> Iterator[None]:
        """Stops the engine from sharing work between rows that begin alike.

        A later token can switch the adapter for the whole row. The engine leaves a linear layer
        alone whose forward pass is set on the instance.
        """
        with ExitStack() as stack:
            for module in self.inner.module.modules():
                stack.enter_context(forward_as(module, module.forward))
            yield


@contextmanager
def _leaving_no_hooks(root: nn.Module) -> Iterator[None]:
    """Removes the hooks that were added in the block, if an exception ends it.

    PEFT takes its hooks off only after a pass that runs to its end, and ours stop early.
    """
    tables = []
    for module in root.modules():
        tables += [module._forward_pre_hooks, module._forward_hooks]
    keys_before = [set(table) for table in tables]
    try:
        yield
    except BaseException:
        for table, old_keys in zip(tables, keys_before, strict=True):
            for key in table.keys() - old_keys:
                del table[key]
        raise


def _wrapper_in(outer: nn.Module) -> Any:
    peft = sys.modules.get("peft")  # Unless it has been imported, nothing is wrapped.
    if peft is None:
        return None
    return next((module for module in outer.modules() if isinstance(module, peft.PeftModel)), None)


def _steers(wrapper: Any, model: Attached) -> bool:
    """Says whether the wrapper does more than pass calls on."""
    if getattr(wrapper.active_peft_config, "alora_invocation_tokens", None):
        return True  # Activated LoRA waits for tokens that the example does not hold.
    through_wrapper = _ThroughWrapper(wrapper, model)
    with model.evaluating():
        error = relative_error(through_wrapper(model.example), model.run(model.example))
    # Passing a call on rounds nothing, so 16 bits get no more room than 32.
    return not error <= step_tolerance(torch.float32)


def with_wrapper(outer: nn.Module, model: Attached) -> Attached:
    """Returns `model`, set to run through the PEFT wrapper in `outer` if that steers it."""
    wrapper = _wrapper_in(outer)
    if wrapper is None or wrapper.get_base_model() is not model.module:
        return model
    if not _steers(wrapper, model):
        return model
    through_wrapper = _ThroughWrapper(wrapper, model)
    lacks: dict[Capability, str] = {
        **model.lacks,
        "weights": f"{_STEERED}; ablation and probes work.",
        "patterns": f"{_STEERED}, and attention cannot be run apart to read its patterns.",
        "gauge": f"{_STEERED}, and there are none to gauge.",
        "cut": f"{_STEERED}, and there are none to cut.",
    }
    return replace(model, run=through_wrapper, lacks=lacks, context=through_wrapper.whole_rows)


def runnable(model: Attached) -> nn.Module:
    """Returns the module that computes what `model` does: its wrapper, if that steers it."""
    return model.run.wrapper if isinstance(model.run, _ThroughWrapper) else model.module
