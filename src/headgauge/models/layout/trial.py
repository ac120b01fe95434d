"""A site's own attention module, run on trial weights.

A layout belongs to the code and not to the weights, so the trials use random weights: dead heads,
heads that attend alike and a `W_O` of zero then prove nothing by accident.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headgauge.models.attached.site import Site, ValueGauge
from headgauge.models.attached.weights import LayerWeights
from headgauge.models.hooking.attention_kernel import any_dtype_attention
from headgauge.models.hooking.patching import cast_floats, map_tensors, tensors_in, upcast
from headgauge.models.hooking.projection import outermost_linears
from headgauge.models.hooking.tracing import Call
from headgauge.models.layout.locate import LayoutError
from headgauge.tolerances import relative_error

_VALUE_SCALE = 100.0  # Large enough to meet any clipping of the values.


class Trial:
    """A site's attention module, run in float32 on a recorded call."""

    def __init__(self, site: Site, call: Call, *, blind: bool = False) -> None:
        """`blind` makes the queries zero, so that no key can change where a head looks."""
        self.site, self.call = site, call
        self.generator = torch.Generator().manual_seed(0)
        self.weights = self._random_weights()
        # Q and K are among these, and could make every head attend alike.
        self.unknown = [] if "q" in site.rows else _other_linears(site)
        if blind:
            queries = {k: t * 0 for k, t in self.weights.tensors().items() if k[-1] == "Q"}
            self.weights = replace(self.weights, **queries)
        self.z, self.output = self.run(self.weights)
        self.tolerance = 1e-4
        # A module may round to 16 bits inside. Doubling the values is exact even then, and where
        # it carries through, another factor shows the rounding noise and nothing else.
        identity = torch.eye(site.d_head).expand(len(site.kv_heads), -1, -1)
        noise = self.value_errors(1.37 * identity)[0]
        if 1e-5 < noise < 1e-2 and self.value_errors(2 * identity)[0] < 1e-6:
            self.tolerance = 10 * noise

    def _random_weights(self) -> LayerWeights:
        weights = self.site.read().to(torch.float32)
        given = [t for t in tensors_in((self.call.args, self.call.kwargs)) if t.is_floating_point()]
        hidden = [t for t in given if t.shape[-1:] == weights.W_V.shape[1:2]]
        size = float(hidden[0].float().square().mean().sqrt().clamp_min(1e-6)) if hidden else 1.0
        large = 1.0 if self.site.architecture.fusion == "tied" else _VALUE_SCALE
        scales = {"V": large, "O": size / large, "Q": 1.0, "K": 1.0}
        fresh = {}
        for name, tensor in weights.tensors().items():
            scale = scales[name[-1]]
            if tensor.ndim == 3:
                scale /= math.sqrt(tensor.shape[1]) * (1.0 if name == "W_O" else size)
            noise = torch.rand(tensor.shape, generator=self.generator).sub_(0.5)
            fresh[name] = noise.mul_(scale * math.sqrt(12)).to(tensor)
        return replace(weights, **fresh)

    def run(self, weights: LayerWeights) -> tuple[Tensor, Tensor]:
        """The heads' output as (position, head, d_head), and all that the module returns."""
        site, seen = self.site, []

        def keep(raw: Tensor) -> Tensor:
            seen.append(raw.clone())
            return raw

        args, kwargs = cast_floats((self.call.args, self.call.kwargs), torch.float32)
        with (
            any_dtype_attention(site.attention),
            upcast(site.attention, torch.float32),
            site.substituted(weights),
            _with_noise(self.unknown, until=lambda: bool(seen)),
            site.tap().raw(keep),
        ):
            output = site.attention(*args, **kwargs)
        shape = (len(site.heads), site.d_head)
        if not seen or not (seen[0].shape[-1] == math.prod(shape) or seen[0].shape[-2:] == shape):
            raise LayoutError(f"the output of {len(site.heads)} heads was not seen at the tap")
        returned = [t.flatten() for t in tensors_in(output) if t.is_floating_point()]
        return seen[0].reshape(-1, *shape).float(), torch.cat(returned).clamp(-1e4, 1e4)

    def matrices(self, kind: ValueGauge, count: int, size: int) -> Tensor:
        """Well-conditioned random matrices of one kind."""
        signs = torch.randint(2, (count, size), generator=self.generator) * 2.0 - 1
        signs[:, 0] = -1
        if kind == "sign":
            return torch.diag_embed(signs)
        scales = torch.diag_embed(signs * (0.5 + torch.rand(count, size, generator=self.generator)))
        if kind == "diagonal":
            return scales
        return torch.linalg.qr(torch.randn(count, size, size, generator=self.generator)).Q @ scales

    def value_errors(self, r: Tensor) -> tuple[float, float]:
        """How far a gauge is from turning each `z` into `z R`, and from keeping the output."""
        z, output = self.run(self.weights.with_value_gauge(r))
        expected = torch.einsum("phd,hde->phe", self.z, r[self.site.kv_head_of].to(self.z))
        return relative_error(z, expected), relative_error(output, self.output)

    def swap_error(self) -> float:
        """The control: neighbouring heads trade values, which is harmless only within one head."""
        weights, n_kv_heads = self.weights, len(self.site.kv_heads)
        if n_kv_heads == 1:
            return math.inf
        b_v = None if weights.b_V is None else weights.b_V.roll(1, 0)
        z, _ = self.run(replace(weights, W_V=weights.W_V.roll(1, 0), b_V=b_v))
        groups = self.site.groups
        pairs = zip(groups.flatten(), groups.roll(1, 0).flatten(), strict=True)
        return min(relative_error(z[:, head], self.z[:, other]) for head, other in pairs)

    def attends_as_one(self) -> bool:
        """Whether all coordinates of a head follow one pattern, whatever scales them afterwards.

        If they all hold the same value, two choices of that value then give parallel outputs.
        """

        def directions(column: int) -> Tensor:
            values = {k: t for k, t in self.weights.tensors().items() if k[-1] == "V"}
            same = {k: t[..., [column]].expand_as(t) for k, t in values.items()}
            return self.run(replace(self.weights, **same))[0]

        first, second = directions(0), directions(-1)
        unit = nn.functional.normalize(first, dim=2)
        along = (second * unit).sum(2, keepdim=True) * unit
        return relative_error(along, second) <= max(1e-2, self.tolerance)

    def moved_by_negating(self, role: str, rows: Tensor) -> Tensor:
        """Which (head, coordinate) of `z` change when `rows[head, coordinate]` change sign."""
        signs = (1 - 2 * rows.float()).to(self.z)
        given = self.weights.tensors()
        changed = {f"W_{role}": given[f"W_{role}"] * signs[:, None]}
        if f"b_{role}" in given:
            changed[f"b_{role}"] = given[f"b_{role}"] * signs
        z, _ = self.run(replace(self.weights, **changed))
        return ((z - self.z).norm(dim=0) > self.tolerance * self.z.norm(dim=0)).cpu()


def _other_linears(site: Site) -> list[nn.Module]:
    own = {module for projection in site.projections for module in projection.module.modules()}
    return [p.module for p in outermost_linears(site.attention).values() if p.module not in own]


@contextmanager
def _with_noise(layers: list[nn.Module], *, until: Callable[[], bool]) -> Iterator[None]:
    """Context in which each of `layers` gives half noise, which is the same in every run.

    The other half is its own output, since a layer that reads the values must go on doing so.
    """

    def noise(seed: int, own: Tensor) -> Tensor:
        if until() or not own.is_floating_point():
            return own
        drawn = torch.randn(own.shape, generator=torch.Generator().manual_seed(seed)).to(own)
        return own / own.square().mean().sqrt().clamp_min(1e-6) + drawn

    def hook(seed: int, _module: nn.Module, _args: Any, output: Any) -> Any:
        return map_tensors(partial(noise, seed), output)

    with ExitStack() as stack:
        for seed, layer in enumerate(layers, 1):
            stack.enter_context(layer.register_forward_hook(partial(hook, seed)))
        yield
