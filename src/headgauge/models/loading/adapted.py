"""Models with a PEFT adapter: loading one, and running one whose wrapper steers it."""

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
from headgauge.tolerances import relative_error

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
    """The adapter in `source`, on the weights beside it or else on the base that it names."""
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
        brought = {k.removeprefix("base_model.model."): t.shape for k, t in stored.items()}
        has_config = bool(source.file("config.json"))
        beside = source.weight_files() if has_config else []
        # Read here, since transformers would put the adapter on without its wrapper.
        state = read_weights(beside, "cpu") if beside else None
    base = source if beside else _base_of(source, settings)
    config = hub.load_config(source if has_config else base, arguments)
    _state_task(base, config, settings, brought)
    model: Any = hub.load_pretrained(
        base, config, dtype=dtype, state=state, device_map=device_map, adapted=brought
    )
    _fit_vocabulary(model, brought)
    hub.name_after(model, source)
    vars(model)["headgauge_source"]["base"] = base
    with hub.quiet_transformers(), explained(f"the adapter in {source.name}"):
        folder = str(Path(files[0]).parent)
        wrapper = peft.PeftModel.from_pretrained(model, folder, config=settings)
        wanted = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    # PEFT only warns, and leaves the adapter as it was initialised.
    check_fit(f"The adapter in {source.name}", missing=wanted.keys() - stored.keys())
    return wrapper.eval()


def _base_of(source: Source, settings: Any) -> Source:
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


def _state_task(base: Source, config: Any, settings: Any, brought: Mapping[str, Any]) -> None:
    """Make `config` state the class that the adapter was trained in."""
    task = getattr(settings.task_type, "value", settings.task_type)
    with explained(base.name, base.revision):
        found = task in _AUTO_CLASS_OF and auto_class(base, config, _AUTO_CLASS_OF[task])
    name = (settings.auto_mapping or {}).get("base_model_class") or (found and found.__name__)
    generates = (config.architectures or [""])[0].endswith("ForConditionalGeneration")
    if name and not (task == "CAUSAL_LM" and generates):  # It was trained in the whole wrapper.
        config.architectures = [name]
    n_classes = next((brought[key][0] for key in _CLASSIFIERS if key in brought), None)
    if n_classes and n_classes != config.num_labels:
        config.num_labels = n_classes


def _fit_vocabulary(model: Any, brought: Mapping[str, Any]) -> None:
    """An adapter that was trained with added tokens brings the larger embedding."""
    for path, module in model.named_modules():
        shape = brought.get(f"{path}.weight") or brought.get(f"{path}.base_layer.weight")
        resized = shape and isinstance(module, nn.Embedding) and shape[0] != module.num_embeddings
        if shape and resized and module is model.get_input_embeddings():
            model.resize_token_embeddings(shape[0], mean_resizing=False)
            return


@dataclass(frozen=True, eq=False)
class _ThroughWrapper:
    """`inner.run`, with each call of the model made by way of its PEFT wrapper."""

    wrapper: nn.Module
    inner: Attached

    def __call__(self, inputs: Inputs) -> Tensor:
        module = self.inner.module
        own = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with forward_as(module, own), _leaving_no_hooks(module):
                return self.wrapper(*args, **kwargs)

        with forward_as(module, forward):
            return self.inner.run(inputs)

    @contextmanager
    def whole_rows(self) -> Iterator[None]:
        """A later token can switch the adapter, so rows that begin alike may not share work.

        The engine leaves a linear layer alone whose forward pass is set on the instance.
        """
        with ExitStack() as stack:
            for module in self.inner.module.modules():
                stack.enter_context(forward_as(module, module.forward))
            yield


@contextmanager
def _leaving_no_hooks(root: nn.Module) -> Iterator[None]:
    """PEFT takes its hooks off only after a pass that runs to its end, and ours stop early."""
    tables = [t for m in root.modules() for t in (m._forward_pre_hooks, m._forward_hooks)]
    before = [set(table) for table in tables]
    try:
        yield
    except BaseException:
        for table, known in zip(tables, before, strict=True):
            for key in table.keys() - known:
                del table[key]
        raise


def with_wrapper(given: nn.Module, model: Attached) -> Attached:
    """`model`, run through the PEFT wrapper in `given` if that does more than pass calls on."""
    peft = sys.modules.get("peft")
    wrapper = peft and next((m for m in given.modules() if isinstance(m, peft.PeftModel)), None)
    if not wrapper or wrapper.get_base_model() is not model.module:
        return model
    through = _ThroughWrapper(wrapper, model)
    # Activated LoRA waits for tokens that the example does not hold.
    if not getattr(wrapper.active_peft_config, "alora_invocation_tokens", None):
        with model.evaluating():
            if relative_error(through(model.example), model.run(model.example)) < 1e-6:
                return model
    lacks: dict[Capability, str] = {
        **model.lacks,
        "weights": f"{_STEERED}; ablation and probes work.",
        "patterns": f"{_STEERED}, and attention cannot be run apart to read its patterns.",
        "gauge": f"{_STEERED}, and there are none to gauge.",
        "cut": f"{_STEERED}, and there are none to cut.",
    }
    return replace(model, run=through, lacks=lacks, context=through.whole_rows)


def runnable(model: Attached) -> nn.Module:
    """The module that computes what `model` does."""
    return model.run.wrapper if isinstance(model.run, _ThroughWrapper) else model.module
