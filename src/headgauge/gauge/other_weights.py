"""Compares all the weights that two models hold beside their heads' circuits."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from headgauge.errors import Unsupported, raise_if_out_of_memory
from headgauge.heads import Head
from headgauge.models.attached.in_effect import Reader, tensors_in_effect
from headgauge.models.attached.model import Attached
from headgauge.models.attached.norms import InputNorm, input_norm, norm_readers
from headgauge.models.attached.per_head import Slot, reordered
from headgauge.models.attached.site import Site
from headgauge.models.hooking.patching import map_tensors
from headgauge.models.hooking.projection import Projection
from headgauge.tolerances import step_tolerance


def foldable_norm(model: Attached, site: Site) -> InputNorm | None:
    """Returns the norm before attention if all its readers are known, so it can be folded away."""
    return input_norm(model, site) if "q" in site.rows else None


def differences(
    a: Attached, b: Attached, pairs: Sequence[tuple[Head, Head]]
) -> tuple[dict[str, float], list[str]]:
    """Returns the relative distance of each weight that differs, and the weights only one has."""
    orders_in_b: dict[int, list[int]] = {}  # They put each head of `b` in its partner's place.
    for head_a, head_b in sorted(pairs):
        site_b = b.sites[head_b.layer]
        if a.sites[head_a.layer].name == site_b.name:
            orders_in_b.setdefault(head_b.layer, []).append(site_b.heads.index(head_b.number))
    readers_a = _weights_outside_circuits(a, {})
    readers_b = _weights_outside_circuits(b, orders_in_b)
    distances = {}
    for name in readers_a:
        if name not in readers_b:
            continue
        x, y = readers_a[name]().cpu().float(), readers_b[name]().cpu().float()
        if x.shape != y.shape:
            distances[name] = float("nan")
        elif not _equal_in_every_entry(x, y):
            distances[name] = float((x - y).norm() / max(x.norm(), y.norm()))
    largest_first = dict(sorted(distances.items(), key=lambda item: -item[1]))
    return largest_first, sorted(readers_a.keys() ^ readers_b.keys())


def _equal_in_every_entry(x: Tensor, y: Tensor) -> bool:
    # A norm would not do, since one changed weight among millions is another model.
    if not x.numel():
        return True
    tolerance = step_tolerance(torch.float32)
    typical_size = float(x.square().mean().sqrt())
    return torch.allclose(x, y, rtol=tolerance, atol=tolerance * typical_size)


def _weights_outside_circuits(model: Attached, orders: dict[int, list[int]]) -> dict[str, Reader]:
    """Returns a reader of each such weight, with norms folded in and heads in the given orders."""
    paths = {module: path for path, module in model.module.named_modules()}

    def key(owner: torch.nn.Module, name: str) -> str:
        return f"{paths[owner]}.{name}".lstrip(".")

    readers = dict(tensors_in_effect(model.module))
    for position, site in enumerate(model.sites):
        order = orders.get(position, [])
        moved = _moved_tensors(site, order)
        if not moved:
            order = list(range(len(site.heads)))
        projection_modules = {projection.module for projection in site.projections}
        for (module, name), tensor in moved.items():  # These are such as sinks and head norms.
            if module not in projection_modules:
                readers[key(module, name)] = tensor.detach
        norm = foldable_norm(model, site)
        if norm:
            prefix = key(norm.module, "")
            readers = {name: read for name, read in readers.items() if not name.startswith(prefix)}
        for projection in norm_readers(site):
            readers.pop(key(projection.module, projection.bias_name), None)
            if norm or projection.module in projection_modules:
                readers[key(projection.module, projection.weight_name)] = partial(
                    _rows_outside_circuits, site, projection, norm, order
                )
        if site.out:
            readers.pop(key(site.out.module, site.out.weight_name), None)
    # Names start from the base model, since one of the two models may have no task head.
    base = paths.get(getattr(model.module, "base_model", model.module), "")
    return {name.removeprefix(f"{base}."): read for name, read in readers.items()}


def _moved_tensors(site: Site, order: list[int]) -> dict[Slot, Tensor]:
    """Returns the site's tensors with its heads in that order, or nothing if they cannot be."""
    if not order or len(order) != len(site.heads):
        return {}
    try:
        return reordered(site, order)
    except (Unsupported, IndexError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        return {}  # The match may split a key-value group.


def _rows_outside_circuits(
    site: Site, projection: Projection, norm: InputNorm | None, order: list[int]
) -> Tensor:
    """Returns the weights and biases of a projection's rows that are in no head's circuit.

    Those are such as gates, the rotary rows of latent attention, or an MLP that shares the norm.
    """
    belongs_to_a_head = torch.zeros(projection.n_out, dtype=torch.bool)
    for rows in site.rows.values():
        if rows.projection == projection:
            belongs_to_a_head[rows.owned.flatten()] = True
    index = torch.arange(projection.n_out)[~belongs_to_a_head]
    queries = site.rows.get("q")
    if queries and queries.projection == projection:
        beside_queries = queries.owned[order, queries.index.shape[1] :]
        index = torch.cat([index, beside_queries.flatten()])
    weight, bias = map_tensors(Tensor.cpu, projection.read())
    weight = weight[index].T
    bias = weight.new_zeros(len(index)) if bias is None else bias[index]
    if norm:
        weight, bias = norm.fold(weight, bias)
    return torch.cat([weight, bias[None]])
