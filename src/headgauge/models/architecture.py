"""Declares where a model keeps its attention heads."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from headgauge.errors import HeadgaugeError, check_choice

Fusion = Literal["concatenated", "grouped", "gated", "latent", "tied", "reused"]
Grouping = Literal["adjacent", "tiled"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Architecture:
    """Says where the heads of one stack of blocks are. `attach` proves it before using it.

    Attributes:
        blocks: Path of the list of blocks, from the model; or the path of each block.
        attention: Path of the attention module, from a block. Blocks without it are passed over.
        q, k, v, out: Paths of the projections, from the attention module. Q and K may be left
            out. Without `out`, the attention module must return its heads side by side. Where
            each head is a module in a list, `*` stands for its number, as in "heads.*.value".
        qkv: One fused projection, in place of `q`, `k` and `v`.
        qkv_rows: Where the heads' rows of `qkv` start and stop, if it has other rows too.
        fusion: How heads lie in the rows of shared projections. "concatenated": all Q, all K,
            all V. "grouped": for each key-value head its queries, its key, its value. "gated":
            each query is followed by a gate of its size. "latent": each head's key is followed
            by its value, and its query by rotary rows. "tied": `k` and `v` are one projection,
            whose keys serve as values. "reused": the values are those of an earlier layer, which
            the proof finds, so only `q` and `out` are given.
        grouping: Which of `n` key-value heads query head `h` reads. "adjacent": neighbours share
            one. "tiled": number `h % n`.
        n_heads, d_head: Give one of the two, as a number or as the name of the attention
            module's attribute that holds it.
        tap: A module whose input is the heads' output, where a norm stands before `out`.
        norm: Path, from a block, of the norm that feeds attention in a pre-norm model.
        norm_readers: Paths, from a block, of other projections that read that norm.
        stack: Prefix of head names, such as "enc", where a model has several stacks.
    """

    blocks: str | tuple[str, ...]
    attention: str = ""
    q: str | None = None
    k: str | None = None
    v: str | None = None
    qkv: str | None = None
    qkv_rows: tuple[int, int] | None = None
    out: str | None = None
    fusion: Fusion = "concatenated"
    grouping: Grouping = "adjacent"
    n_heads: int | str | None = None
    d_head: int | str | None = None
    tap: str | None = None
    norm: str | None = None
    norm_readers: tuple[str, ...] = ()
    stack: str = ""

    def __post_init__(self) -> None:
        check_choice("fusion", self.fusion, get_args(Fusion))
        check_choice("grouping", self.grouping, get_args(Grouping))
        if self.fusion == "reused":
            self._check_reused_paths()
        else:
            self._check_paths()
        if self.qkv_rows and not self.qkv:
            raise HeadgaugeError("An Architecture with qkv_rows= needs qkv=.")
        if (self.n_heads is None) == (self.d_head is None):
            raise HeadgaugeError("An Architecture needs exactly one of n_heads= and d_head=.")

    def _check_reused_paths(self) -> None:
        if self.k or self.v or self.qkv or not (self.q and self.out):
            raise HeadgaugeError(
                'With fusion="reused", an Architecture needs q= and out=, and takes no k=, v= or '
                "qkv=."
            )

    def _check_paths(self) -> None:
        gives_values_once = (self.qkv is None) != (self.v is None)
        if not gives_values_once or (self.qkv and (self.q or self.k)):
            raise HeadgaugeError("An Architecture needs either qkv=, or v= (with q= and k=).")
        if self.fusion == "tied" and not (self.q and self.k == self.v):
            raise HeadgaugeError(
                'With fusion="tied", an Architecture needs q=, and one path as both k= and v=.'
            )

    @property
    def paths(self) -> dict[str, str]:
        """Returns the path of the projection for each of "q", "k" and "v" that has one."""
        paths = {"q": self.q or self.qkv, "k": self.k or self.qkv, "v": self.v or self.qkv}
        return {role: path for role, path in paths.items() if path}

    def __repr__(self) -> str:
        arguments = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                arguments.append(f"{field.name}={value!r}")
        return f"Architecture({', '.join(arguments)})"
