"""Lets attention that has lost all its heads take no time."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from headgauge.errors import raise_if_out_of_memory
from headgauge.models.attached.library import is_transformers
from headgauge.models.attached.model import Attached
from headgauge.models.attached.site import Site
from headgauge.models.surgery.cut import Surgery
from headgauge.models.surgery.modeling_pruned import SkippedAttention
from headgauge.models.surgery.narrowing import SHAPE_ERRORS
from headgauge.tolerances import relative_error, step_tolerance


def skip_attention(model: Attached, emptied: Sequence[Site], surgery: Surgery) -> None:
    """Skips the attention of sites whose heads were just cut out, if the output stays the same.

    Where it does not, as when attention adds the residual stream itself, those sites go on
    running one head of zeros.
    """
    if not emptied:
        return
    last_layers = dict(map(_core_and_last_layer, emptied))
    returned: dict[nn.Module, Any] = {}
    with model.evaluating(), ExitStack() as hooks:
        for core in last_layers:
            hooks.enter_context(
                core.register_forward_hook(lambda m, _args, output: returned.update({m: output}))
            )
        expected = model.run_example()

    attempt = Surgery()
    surgery.on_undo(attempt.undo)
    for core, output in returned.items():
        is_tensor = isinstance(output, Tensor)
        # In other code, a further result may be a cache that the example does not ask for.
        if is_tensor or is_transformers(model.module):
            skipped = SkippedAttention(core, last_layers[core], 0 if is_tensor else len(output))
            attempt.set(vars(core), "forward", skipped)
            attempt.set(vars(core), "skipped_attention", skipped)
    if not _still_gives(model, expected):
        attempt.undo()


def _core_and_last_layer(site: Site) -> tuple[nn.Module, str]:
    """Returns the innermost module that holds Q, K and V, and the path of its last projection.

    BERT keeps its output projection beside that module, together with a norm that must still run.
    """
    layout = site.architecture
    parents = {path.rpartition(".")[0] for path in layout.paths.values()}
    core = parents.pop() if len(parents) == 1 else ""
    prefix = f"{core}." if core else ""
    assert layout.out
    last_layer = layout.out if layout.out.startswith(prefix) else layout.paths["v"]
    return site.attention.get_submodule(core), last_layer.removeprefix(prefix)


def _still_gives(model: Attached, expected: Tensor) -> bool:
    try:
        with model.evaluating():
            return relative_error(model.run_example(), expected) <= step_tolerance(model.dtype)
    except (*SHAPE_ERRORS, TypeError, AttributeError) as error:
        raise_if_out_of_memory(error)
        return False
