"""Builds models from which attention heads and MLP neurons were cut.

A pruned model is its family's own class, with some layers resized as `cuts` in config.json says.
headgauge copies this file into each folder that it saves, and loads those folders with it too, so
it may import only torch and transformers.

Models that were saved whole with `torch.save` name this module, `_blank`, and the four classes
below with their attributes and hook methods. None of those may be renamed.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn

MODEL_TYPE = "headgauge_pruned_v2"  # No stock class answers to it, so none fills tensors at random.
_THIS_MODULE = "modeling_pruned"
_CLASSES_MODULE = "pruned_classes"


class EmptyProjection(nn.Module):
    """Stands in for a projection of a layer with no heads left.

    It hands on one head of zeros, since attention code and caches break on no heads at all.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)
        self.out_features, self.in_features = weight.shape
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(*x.shape[:-1], self.width)
        return zeros + self.bias if self.bias is not None and len(self.bias) else zeros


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
        if "empty" in cuts[path]:
            parent, _, name = path.rpartition(".")
            modules[parent].register_module(name, _emptied(modules[path], cuts[path]))
        else:
            _resize_module(modules[path], cuts[path])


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
    if "narrow_input" in cut:
        narrow_input = NarrowInput(module, int(cut["narrow_input"]))
        attributes.update(forward=narrow_input, narrow_input=narrow_input)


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
    def to_dict(self: Any) -> dict[str, Any]:
        return {**stock.to_dict(self), "model_type": MODEL_TYPE}

    subclass = _subclass(stock, to_dict=to_dict)
    subclass.model_type = MODEL_TYPE
    return subclass


@functools.cache
def _model_class(stock: Any) -> Any:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        config.model_type = config.pruned_from
        stock.__init__(self, config, *args, **kwargs)
        resize(self, config.cuts)

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        stock.save_pretrained(self, save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            _write_code(self, Path(save_directory))

    subclass = _subclass(stock, __init__=__init__, save_pretrained=save_pretrained)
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
    config.auto_map = {auto: f"{_CLASSES_MODULE}.{name}" for auto, name in names.items()}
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
