"""Opening a model, and working on its heads by hand."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar, Unpack, overload

from torch import nn

from headgauge.api.calls import Call, apart_from_caller, documented
from headgauge.data.dataset import DataOptions
from headgauge.data.read import Data, check_exists, read_data
from headgauge.engine.observing.recording import Recording, record_heads
from headgauge.engine.running.fit import fitted
from headgauge.engine.variants.user_edits import Change, changing
from headgauge.files import PathLike
from headgauge.heads import parse_heads
from headgauge.models.attached.model import Attached
from headgauge.models.loading.opening import Model, open_model, open_module, outermost
from headgauge.options import Heads, LoadOptions, ModelOptions, RecordOptions, select_options

M = TypeVar("M", bound=nn.Module)


@documented
def load(model: PathLike, **options: Unpack[LoadOptions]) -> nn.Module:
    """Open a hub name, a folder, `timm:NAME`, `file.py:factory` or a script as a plain module.

    It is in eval mode, in float32 and on the CPU unless `dtype` and `device` say otherwise.
    """
    Call.of(load, locals())
    return open_module(model, options)


@documented
def attach(model: Model, **options: Unpack[ModelOptions]) -> Attached:
    """Find a model's heads, and prove their layout on the model's own forward pass.

    The layout comes from `architecture` if given, else from the table of families, else (or with
    `discover=True`) from a search.
    """
    Call.of(attach, locals())
    return open_model(model, options)


@overload
def edit(
    model: M, edits: Mapping[str, Change], **options: Unpack[ModelOptions]
) -> AbstractContextManager[M]: ...
@overload
def edit(
    model: PathLike | Attached, edits: Mapping[str, Change], **options: Unpack[ModelOptions]
) -> AbstractContextManager[nn.Module]: ...
@contextmanager
@documented
def edit(
    model: Model, edits: Mapping[str, Change], **options: Unpack[ModelOptions]
) -> Iterator[Any]:
    """Change heads for the length of a `with` block, which yields the model's own module.

    `edits` maps a head's name to a number that scales its output `z`, a tensor that replaces it
    (broadcast to `[batch, seq, d_head]`), or a function of it. Blocks nest, the outer edit first,
    and the model comes back as it was, also after an error.
    """
    Call.of(edit, locals())
    with apart_from_caller():
        attached = open_model(model, options, preprocess=False)
    module = outermost(model, attached)
    module = attached.module if module is None else module
    with changing(attached, edits, module):
        yield module


@documented
def record(
    model: Model,
    data: Data | None = None,
    *,
    heads: Heads | None = None,
    **options: Unpack[RecordOptions],
) -> Recording:
    """Each head's output `z`, what it writes, and its attention pattern, on every example.

    Without `heads`, all are recorded. A request that would not fit in memory is refused.
    """
    Call.of(record, locals())
    reading = DataOptions(**select_options(options, DataOptions))
    check_exists(data)
    attached = open_model(model, select_options(options, ModelOptions))
    chosen = None if heads is None else parse_heads(attached.layers, heads)
    as_written = replace(attached.spec, scored=False)
    return record_heads(attached, fitted(attached, read_data(data, as_written, reading)), chosen)
