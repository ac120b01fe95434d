"""Builds models from which attention heads, MLP neurons and blocks were cut, or that gained biases.

A pruned model is its family's own class, with some layers resized as `cuts` in config.json says.
headgauge copies this file into each folder that it saves, and loads those folders with it too, so
it may import only torch and transformers.

Models that were saved whole with `torch.save` name this module, `_blank`, `bypass_adapters`, and
the public classes below with their attributes and hook methods. None of those may be renamed.
"""

import functools
import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

MODEL_TYPE = "headgauge_pruned_v3"  # No stock class answers to it, so none fills tensors at random.
_THIS_MODULE = "modeling_pruned"
_CLASSES_MODULE = "pruned_classes"
_PLAIN_ARGUMENTS = (Tensor, tuple, int, float, str)


class EmptyProjection(NonDynamicallyQuantizableLinear):
    """Stands in for a projection of a layer with no heads or neurons left.

    It hands on one head or neuron of zeros, since a model's code and caches break on none at all.
    Its base class makes it a linear layer to peft, and one to leave alone to quantisers.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, width: int) -> None:
        nn.Module.__init__(self)
        self.weight = nn.Parameter(weight)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))
        self.out_features, self.in_features = weight.shape
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(*x.shape[:-1], self.width)
        return zeros + self.bias if self.bias is not None and len(self.bias) else zeros


def bypass_adapters(parent: nn.Module, _args: Any) -> None:
    """Makes the adapters around a module's empty projections, which have no weights, pass calls on.

    It is a hook that runs before the module, since peft may add adapters at any time.
    """
    for child in parent.children():
        wrapped = child._modules.get("base_layer")
        if isinstance(wrapped, EmptyProjection) and "forward" not in vars(child):
            vars(child)["forward"] = wrapped.forward


class CacheFitter:
    """Lets a layer use a cache that was made for the number of heads that the config states."""

    def __init__(self, n_heads: int, kept: list[int]) -> None:
        self.n_heads = n_heads  # Of keys and values, before the cut.
        self.kept = kept  # The original numbers of those that remain.

    def hook(self, attention: nn.Module) -> None:
        attention.register_forward_pre_hook(self.before, with_kwargs=True)

    def before(self, attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Fits the cache among the layer's arguments, whose name differs between families."""
        index = attention.layer_idx
        return (
            tuple(self._fitted(value, index) for value in args),
            {name: self._fitted(value, index) for name, value in kwargs.items()},
        )

    def _fitted(self, value: Any, index: int) -> Any:
        cache = getattr(value, "self_attention_cache", value)
        if isinstance(cache, Mapping) or not hasattr(cache, "update"):
            return value
        if not hasattr(cache, "layers"):
            return _PagedCacheView(cache, self.n_heads, len(self.kept))
        # A static cache is allocated beforehand, and prefix tuning fills a cache beforehand.
        keys = getattr(cache.layers[index], "keys", None) if index < len(cache.layers) else None
        if keys is not None and keys.ndim == 4 and keys.shape[1] == self.n_heads:
            layer = cache.layers[index]
            layer.keys, layer.values = keys[:, self.kept], layer.values[:, self.kept]
        return value


class _PagedCacheView:
    """Pads a layer's keys and values for a paged cache, whose layers must all have one shape."""

    def __init__(self, cache: Any, n_heads: int, n_kept: int) -> None:
        self.cache = cache
        self.n_heads = n_heads
        self.n_kept = n_kept

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        padding = (0, 0, 0, 0, 0, self.n_heads - self.n_kept)
        keys, values = (nn.functional.pad(x, padding) for x in (key_states, value_states))
        return tuple(x[:, : self.n_kept] for x in self.cache.update(keys, values, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


class ConfigView:
    """Shows one layer the model's shared config, with that layer's sizes in place of some."""

    def __init__(self, config: Any, **layer_sizes: int) -> None:
        vars(self).update(layer_sizes, shared=getattr(config, "shared", config))

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask for these before `shared` is set.
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)


class BiasSlicer:
    """Gives a layer only its remaining heads' part of a position bias that all layers share."""

    def __init__(self, n_heads: int) -> None:
        self.n_heads = n_heads  # Before the cut.
        self.kept = list(range(n_heads))  # The original numbers of the heads that remain.
        self.whole: Tensor | None = None  # The bias of all heads, while the layer runs.

    def hook(self, attention: Any) -> list[Any]:
        """Registers the hooks on an attention module, and returns their handles."""
        handles = [attention.register_forward_pre_hook(self.before, with_kwargs=True)]
        if "position_bias" in inspect.signature(attention.forward).parameters:
            handles.append(attention.register_forward_hook(self.after))
        if (table := getattr(attention, "relative_attention_bias", None)) is not None:
            handles.append(table.register_forward_hook(self.table))
        return handles

    def before(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Slices the biases that the layer is called with."""
        self.whole = kwargs.get("position_bias")
        kwargs = dict(kwargs)
        if (alibi := kwargs.get("alibi")) is not None and alibi.ndim == 3:
            kwargs["alibi"] = alibi.unflatten(0, (-1, self.n_heads))[:, self.kept].flatten(0, 1)
        for name in ("alibi", "position_bias", "attention_mask"):
            bias = kwargs.get(name)
            if isinstance(bias, Tensor) and bias.ndim == 4 and bias.shape[1] == self.n_heads:
                kwargs[name] = bias[:, self.kept]
        return args, kwargs

    def table(self, _module: nn.Module, _args: Any, biases: Tensor) -> Tensor:
        """Slices the biases that the first layer of a stack looks up in its table."""
        self.whole = biases.permute(2, 0, 1)[None]
        return biases[..., self.kept]

    def after(self, _module: nn.Module, _args: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        """Hands the bias of all heads on to the next block."""
        whole_bias = self.whole
        self.whole = None
        return (output[0], whole_bias, *output[2:])


class NarrowInput:
    """Replaces the `forward` of attention that takes the width of its heads from its input's.

    The attention's code is shown a stand-in of the new width, and its layers get the real input.
    """

    def __init__(self, attention: nn.Module, width: int) -> None:
        self.attention = attention
        self.width = width

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real_input = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        # It holds NaN, so that any use of more than its shape shows.
        stand_in = real_input.new_full((), float("nan")).expand(*real_input.shape[:-1], self.width)

        def restore(_layer: nn.Module, layer_args: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(real_input if x is stand_in else x for x in layer_args)

        with ExitStack() as stack:
            for layer in self.attention.modules():
                if layer is not self.attention:
                    stack.enter_context(layer.register_forward_pre_hook(restore, prepend=True))
            return type(self.attention).forward(
                self.attention,
                *(stand_in if x is real_input else x for x in args),
                **{name: stand_in if x is real_input else x for name, x in kwargs.items()},
            )


class SkippedAttention:
    """Replaces the `forward` of attention with no heads left, and computes no attention at all.

    A call that brings a cache or asks for patterns still runs the attention's own code, on its one
    head of zeros, since a model reads the length of the text so far from any layer's cache.
    """

    def __init__(self, attention: nn.Module, last_layer: str, n_results: int) -> None:
        self.attention = attention
        self.last_layer = last_layer  # The path of the `EmptyProjection` that gives the output.
        self.n_results = n_results  # Zero if the attention returns a tensor, and not a tuple.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attention = self.attention
        values = (*args, *kwargs.values())
        may_hold_cache = not all(x is None or isinstance(x, _PLAIN_ARGUMENTS) for x in values)
        by_default = getattr(vars(attention).get("config"), "output_attentions", False)
        if may_hold_cache or kwargs.get("output_attentions", by_default):
            own_forward = functools.partial(type(attention).forward, attention)
            return vars(attention).get("narrow_input", own_forward)(*args, **kwargs)
        stream = next(x for x in values if isinstance(x, Tensor))
        output = attention.get_submodule(self.last_layer)(stream)
        return (output, *[None] * (self.n_results - 1)) if self.n_results else output


def modules_of(model: Any) -> dict[str, nn.Module]:
    """Returns the modules by path, and again under `base_model`, which suits any task head."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if not hasattr(model, "base_model_prefix"):
        return modules
    in_base = dict(model.base_model.named_modules(prefix="base_model", remove_duplicate=False))
    return in_base | modules


def linear_sizes(layer: Any) -> dict[str, int]:
    """Returns the attributes of a `Linear` or `Conv1D` that follow from its weight's shape."""
    names = ("nx", "nf") if "nf" in vars(layer) else ("out_features", "in_features")
    return dict(zip(names, layer.weight.shape, strict=True)) if names[0] in vars(layer) else {}


def resize(model: nn.Module, cuts: Mapping[str, Any]) -> None:
    """Gives a freshly built model the shapes that were saved.

    `cuts` comes from a file that anyone may have written, so only whole numbers are ever set.
    """
    modules = modules_of(model)
    for path in modules.keys() & cuts.keys():  # An encoder may be loaded without its decoder.
        if "bias" in cuts[path].get("shapes", ()) and modules[path].bias is None:
            modules[path].bias = zero_bias(modules[path])
        if "empty" in cuts[path]:
            parent, _, name = path.rpartition(".")
            modules[parent].register_module(name, _emptied(modules[path], cuts[path]))
            if bypass_adapters not in modules[parent]._forward_pre_hooks.values():
                modules[parent].register_forward_pre_hook(bypass_adapters)
        else:
            _resize_module(modules[path], cuts[path])


def zero_bias(layer: Any) -> nn.Parameter:
    """Returns a bias for a linear layer that has none."""
    return nn.Parameter(layer.weight.new_zeros(len(layer.weight)), layer.weight.requires_grad)


def _emptied(projection: Any, cut: Mapping[str, Any]) -> EmptyProjection:
    weight = projection.weight.new_zeros(cut["shapes"]["weight"])
    bias = _cropped(projection.bias, cut["shapes"].get("bias"))
    return EmptyProjection(weight, bias, int(cut["empty"]))


def _resize_module(module: Any, cut: Mapping[str, Any]) -> None:
    attributes = vars(module)
    for name, shape in cut.get("shapes", {}).items():
        module._parameters[name] = _cropped(module._parameters[name], shape)
    for name, size in (linear_sizes(module) | cut.get("sizes", {})).items():
        if type(attributes.get(name)) is int:
            attributes[name] = int(size)
    if "config" in cut:
        layer_sizes = {name: int(size) for name, size in cut["config"].items()}
        attributes["config"] = ConfigView(module.config, **layer_sizes)
    if "biases" in cut and "bias_slicer" not in attributes:
        slicer = BiasSlicer(int(cut["biases"]["n_heads"]))
        slicer.kept = [int(head) for head in cut["biases"]["kept"]]
        slicer.hook(module)
        attributes["bias_slicer"] = slicer
    if "cache" in cut:
        fit_caches(module, int(cut["cache"]["n_heads"]), list(map(int, cut["cache"]["kept"])))
    if "narrow_input" in cut:
        narrow_input = NarrowInput(module, int(cut["narrow_input"]))
        attributes.update(forward=narrow_input, narrow_input=narrow_input)
    if "skipped" in cut:
        last_layer, n_results = cut["skipped"]["last_layer"], cut["skipped"]["n_results"]
        skipped = SkippedAttention(module, str(last_layer), int(n_results))
        attributes.update(forward=skipped, skipped_attention=skipped)
    if "blocks" in cut:
        attributes["kept_blocks"] = list(map(int, cut["blocks"]))


def fit_caches(attention: nn.Module, n_heads: int, kept: list[int]) -> None:
    """Tells an attention module which of the `n_heads` heads in a cache it still has."""
    attributes = vars(attention)
    if "cache_fitter" not in attributes:
        attributes["cache_fitter"] = CacheFitter(n_heads, kept)
        attributes["cache_fitter"].hook(attention)
    attributes["cache_fitter"].kept = kept


def _cropped(parameter: Tensor | None, shape: Any) -> nn.Parameter | None:
    """Returns a parameter of the smaller `shape`, for the saved values to be loaded into."""
    if parameter is None or shape is None:
        return None
    corner = tuple(slice(size) for size in shape)
    return nn.Parameter(parameter.detach()[corner].clone(), parameter.requires_grad)


def is_stock(cls: type) -> bool:
    """Says whether the class belongs to the transformers library."""
    return cls.__module__.startswith("transformers.")


def has_own_code(cls: type) -> bool:
    """Says whether the class came with a checkpoint."""
    return cls.__module__.startswith("transformers_modules.")


def pruned_class(name: str | type) -> Any:
    """Returns the pruned counterpart of a model or config class, or of transformers' `name`."""
    import transformers

    stock = getattr(transformers, name, None) if isinstance(name, str) else name
    if isinstance(stock, type) and issubclass(stock, nn.Module):
        return _model_class(stock)  # type: ignore[arg-type]
    if isinstance(stock, type) and issubclass(stock, transformers.PreTrainedConfig):
        return _config_class(stock)
    raise ValueError(f"The installed transformers has no class {name}.")


def _subclass(stock: type, **members: Any) -> Any:
    """Returns a subclass with the name and module of `stock`, by which transformers knows it."""
    pickled_as = stock.__name__ if is_stock(stock) else stock
    members |= {
        "__module__": stock.__module__,
        "stock_class": stock,
        # Under its name, pickle would find the stock class.
        "__reduce_ex__": lambda self, _protocol: (_blank, (pickled_as,), vars(self)),
        # Otherwise saving would copy the stock source file into the folder.
        "register_for_auto_class": classmethod(lambda cls, auto_class=None: None),
    }
    return type(stock.__name__, (stock,), members)


def _blank(name: str | type) -> Any:
    """Returns an empty pruned model or config, which `pickle` or `copy` then fills."""
    return object.__new__(pruned_class(name))


@functools.cache
def _config_class(stock: Any) -> Any:
    """Returns a class whose configs are of the family in memory, and of our type in a file.

    peft and the Auto classes of tokenizers choose their defaults by the family.
    """

    def from_dict(cls: Any, stored: dict[str, Any], **kwargs: Any) -> Any:
        family = stored.get("pruned_from", stock.model_type)
        return stock.from_dict.__func__(cls, stored | {"model_type": family}, **kwargs)

    def to_dict(self: Any) -> dict[str, Any]:
        return {**stock.to_dict(self), "model_type": getattr(self, "pruned_from", stock.model_type)}

    def to_json_string(self: Any, *args: Any, **kwargs: Any) -> str:
        stored = json.loads(stock.to_json_string(self, *args, **kwargs))
        return json.dumps(stored | {"model_type": MODEL_TYPE}, indent=2, sort_keys=True) + "\n"

    subclass = _subclass(
        stock, from_dict=classmethod(from_dict), to_dict=to_dict, to_json_string=to_json_string
    )
    subclass.model_type = MODEL_TYPE
    return subclass


@functools.cache
def _model_class(stock: Any) -> Any:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        config.model_type = config.pruned_from
        stock.__init__(self, config, *args, **kwargs)
        resize(self, config.cuts)

    def save_pretrained(
        self: Any, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        stock.save_pretrained(self, save_directory, is_main_process, *args, **kwargs)
        if is_main_process:
            _write_code(self, Path(save_directory))

    def _upload_modified_files(self: Any, working_dir: Any, *args: Any, **kwargs: Any) -> Any:
        _write_code(self, Path(working_dir))  # `save_pretrained` uploads before it returns.
        return stock._upload_modified_files(self, working_dir, *args, **kwargs)

    def _get_static_cache_init_shape(self: Any) -> Any:
        """Sizes each layer's cache, since a compiled pass must not allocate one that fits."""
        shape = stock._get_static_cache_init_shape(self)
        if shape is None:
            return None
        n_heads, head_size = shape
        if isinstance(n_heads, int):
            n_heads = [n_heads] * self.config.get_text_config(decoder=True).num_hidden_layers
        for module in self.get_decoder().modules():
            if fitter := vars(module).get("cache_fitter"):
                n_heads[module.layer_idx] = len(fitter.kept)
        return n_heads, head_size

    subclass = _subclass(
        stock,
        __init__=__init__,
        save_pretrained=save_pretrained,
        _upload_modified_files=_upload_modified_files,
        _get_static_cache_init_shape=_get_static_cache_init_shape,
    )
    subclass.config_class = _config_class(stock.config_class)
    subclass.headgauge_architecture = property(_head_layout)
    return subclass


def _head_layout(model: Any) -> Any:
    """Tells headgauge where the heads are, in a family that it has in no table."""
    reader = sys.modules.get("headgauge.models.surgery.record")  # Only headgauge ever asks.
    if reader is None or not model.config.head_layout:
        raise AttributeError("headgauge_architecture")
    return reader.declared(vars(model.config))


def _write_code(model: Any, folder: Path) -> None:
    """Writes this file into the folder, and the one by which the Auto classes open the folder."""
    if getattr(model, "_hf_peft_config_loaded", False):  # Only its adapter was saved.
        return
    stock, config = model.stock_class, model.config
    lines = [f"from .{_THIS_MODULE} import pruned_class", ""]
    if has_own_code(stock):
        classes = _checkpoint_classes(stock, config)
        names = {auto: cls.__name__ for auto, cls in classes.items()}
        for cls in dict.fromkeys(classes.values()):
            module_name = _make_importable(cls, folder)
            lines.append(f"from {module_name} import {cls.__name__}")
        lines += [f"{name} = pruned_class({name})" for name in dict.fromkeys(names.values())]
    else:
        names = {"AutoConfig": stock.config_class.__name__, **auto_classes(config.pruned_from)}
        lines += [f'{name} = pruned_class("{name}")' for name in dict.fromkeys(names.values())]
    preprocessors = {
        auto: target
        for auto, target in getattr(config, "auto_map", {}).items()
        if not auto.startswith("AutoModel")
    }
    classes_here = {auto: f"{_CLASSES_MODULE}.{name}" for auto, name in names.items()}
    config.auto_map = preprocessors | classes_here
    config.to_json_file(folder / "config.json")
    (folder / f"{_CLASSES_MODULE}.py").write_text("\n".join([*lines, ""]), encoding="utf-8")
    (folder / f"{_THIS_MODULE}.py").write_bytes(Path(__file__).read_bytes())


def _make_importable(cls: type, folder: Path) -> str:
    """Copies a checkpoint's own code into the folder, and returns the module to import there."""
    from transformers.dynamic_module_utils import custom_object_save

    if not has_own_code(cls):
        return cls.__module__
    custom_object_save(cls, folder)
    return "." + cls.__module__.rpartition(".")[2]


def _checkpoint_classes(stock: Any, config: Any) -> dict[str, type]:
    """Returns, by Auto class, the model's class and those in its file that its config names."""
    in_same_file = vars(sys.modules[stock.__module__])
    classes = {}
    for auto, target in getattr(config, "auto_map", {}).items():
        if auto.startswith("AutoModel") and (cls := in_same_file.get(target.rpartition(".")[2])):
            classes[auto] = cls
    if stock not in classes.values():
        classes[stock._auto_class or "AutoModel"] = stock
    return {"AutoConfig": config.stock_class, **classes}


def auto_classes(family: str) -> dict[str, str]:
    """Returns the name of each Auto class that serves this family, with the class it stands for."""
    from transformers.models.auto import modeling_auto

    class_names = {}
    for auto, auto_class in vars(modeling_auto).items():
        if auto.startswith("AutoModel") and hasattr(auto_class, "_model_mapping"):
            name = auto_class._model_mapping._model_mapping.get(family)
            if isinstance(name, str):
                class_names[auto] = name
    return class_names
