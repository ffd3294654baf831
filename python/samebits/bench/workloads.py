"""What the benchmark runs, and the targets that it holds the results to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from samebits import runtime


class Input(NamedTuple):
    """One operand. Without a format it is BF16; with one it is E4M3, and any blocks lie along `axis`."""

    shape: tuple[int, ...]
    format: str | None = None
    axis: int = -1

    @property
    def dtype(self) -> str:
        return "float8_e4m3fn" if self.format else "bfloat16"

    @property
    def bytes(self) -> int:
        """Without the scales."""
        return math.prod(self.shape) * (1 if self.format else 2)


@dataclass(frozen=True)
class Gemm:
    """`[m, k] @ [n, k].T` with BF16 output."""

    m: int
    n: int
    k: int
    fp8: bool = False
    blocks: bool = False  # FP8 scales for each 1 x 128 of `a` and 128 x 128 of `b`, in place of one for each tensor

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def multiply_adds(self) -> int:
        return self.m * self.n * self.k

    @property
    def inputs(self) -> tuple[Input, ...]:
        formats = ("fp8_1x128", "fp8_128x128") if self.blocks else ("fp8_tensor", "fp8_tensor")
        sides = zip((self.m, self.n), formats, strict=True)
        return tuple(Input((rows, self.k), format if self.fp8 else None) for rows, format in sides)

    @property
    def kernels(self) -> list[runtime.Kernel]:
        a, b = self.inputs
        return runtime.gemm_kernels(a.shape, b.shape, a.dtype, a_format=a.format, b_format=b.format)


class Requests(NamedTuple):
    """`batch` sequences, each with its last `queries` tokens attending to its `keys`."""

    batch: int
    queries: int
    keys: int

    @property
    def name(self) -> str:
        return f"B{self.batch}" + f" Q{self.queries}" * (1 < self.queries < self.keys)


Formats = Literal["BF16", "FP8", "MXFP8", "FP8 cache"]

# Those of Q, and of K and V
_FORMATS: dict[Formats, tuple[str | None, str | None]] = {
    "BF16": (None, None),
    "FP8": ("fp8_tensor", "fp8_tensor"),
    "MXFP8": ("mxfp8", "mxfp8"),
    "FP8 cache": (None, "fp8_tensor"),
}


@dataclass(frozen=True)
class Attention:
    """One call with BF16 output. Requests of several sizes need `packed`."""

    requests: tuple[Requests, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    formats: Formats = "BF16"
    packed: bool = False  # Q is, and so are K and V unless they are paged
    page: int | None = None
    softcap: float | None = None

    @property
    def name(self) -> str:
        heads = f"H{self.heads}/{self.kv_heads}"
        first, *others = self.requests
        features = {
            "causal": self.causal and not others,
            "packed": self.packed and not others,
            f"page {self.page}": self.page,
            "softcap": self.softcap,
            self.formats: self.formats not in ("BF16", "FP8"),
        }
        shape = f"mixed {heads}" if others else f"{first.name} {heads} S{first.keys}"
        return " ".join([shape, f"D{self.dim}", *(feature for feature, present in features.items() if present)])

    @property
    def fp8(self) -> bool:
        return self.formats != "BF16"

    @property
    def decodes(self) -> bool:
        return all(each.queries == 1 for each in self.requests)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys."""
        return [(each.queries, each.keys) for each in self.requests for _ in range(each.batch)]

    @property
    def pages(self) -> list[int]:
        """Each sequence's pages."""
        return [math.ceil(keys / self.page) for _, keys in self.lengths] if self.page else []

    @property
    def multiply_adds(self) -> int:
        """A causal mask hides half of a square, as in FlashAttention's figures."""
        return self.heads * self.dim * sum(q * (2 * k - q * self.causal) for q, k in self.lengths)

    @property
    def inputs(self) -> tuple[Input, ...]:
        queries, keys = zip(*self.lengths, strict=True)
        q_rows, kv_rows = ((sum(each),) if self.packed else (len(each), each[0]) for each in (queries, keys))
        kv = (*((sum(self.pages), self.page) if self.page else kv_rows), self.kv_heads, self.dim)
        q_format, kv_format = _FORMATS[self.formats]
        return Input((*q_rows, self.heads, self.dim), q_format), Input(kv, kv_format), Input(kv, kv_format, axis=-3)

    @property
    def kernels(self) -> list[runtime.Kernel]:
        q, k, v = self.inputs
        return runtime.attention_kernels(
            q.shape,
            k.shape,
            v.shape,
            q.dtype,
            k_dtype=k.dtype,
            v_dtype=v.dtype,
            softcap=self.softcap,
            sequences=len(self.lengths) if self.packed else None,
            max_pages=max(self.pages, default=None),
            mxfp8=self.formats == "MXFP8",
        )

    @property
    def dense(self) -> "Attention":
        """The same shape with no feature, in BF16 or per-tensor FP8."""
        return Attention(self.requests, self.heads, self.kv_heads, self.dim, self.causal, "FP8" if self.fp8 else "BF16")

    @property
    def plain(self) -> tuple["Attention", ...]:
        """The calls that show what this one's features cost: a mixed call's parts, and else the dense call."""
        if len(self.requests) == 1:
            return (self.dense,)
        return tuple(replace(self, requests=(each,), packed=False) for each in self.requests)


def prefill(batch: int, heads: int, kv_heads: int, length: int, dim: int, **options: Any) -> Attention:
    """Self-attention over `batch` sequences of `length` tokens."""
    return Attention((Requests(batch, length, length),), heads, kv_heads, dim, **options)


def decode(batch: int, heads: int, kv_heads: int, length: int, dim: int, **options: Any) -> Attention:
    """One query for each of `batch` caches of `length` keys."""
    return Attention((Requests(batch, 1, length),), heads, kv_heads, dim, **options)


Workload = Gemm | Attention

OURS = "samebits"
PLAIN = "plain"
# Attention's scratch is linear in its inputs: at most a copy of them widened from 8 bits to 16, and this allowance.
SCRATCH_PER_INPUT_BYTE, SCRATCH_ALLOWANCE = 2, 64_000_000
WORST_ROW_SHARE = 0.85  # no single row may fall under this share of its group's floor
RECORDED_ON = "NVIDIA H100 80GB HBM3"


@dataclass(frozen=True)
class Target:
    """The best of these peers' times over ours should reach `ratio`, as a geometric mean over the rows."""

    ratio: float
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Group:
    """Without targets, its rows race against their `plain` forms and not against a peer."""

    title: str
    rows: tuple[Workload, ...]
    floor: Target | None = None
    goal: Target | None = None
    subsets: Mapping[str, tuple[Workload, ...]] = field(default_factory=dict)  # summarized beside the whole group
    # Peers that must be built from source. Their microseconds were taken with the same method, on RECORDED_ON.
    recorded: Mapping[str, Mapping[Workload, float]] = field(default_factory=dict)
    memory_bound: bool = False  # its rate is in bytes and not in FLOPs

    @property
    def rival(self) -> str:
        return "the peer's" if self.floor else "the plain form's"


# M, N, K: DeepGEMM 2.6.1 in BF16, and in block-scaled FP8
_GEMMS = {
    (8192, 8192, 8192): (None, 762.0),
    (4096, 4096, 4096): (176.0, 100.0),
    (4096, 7168, 2048): (None, 93.8),
    (4096, 12288, 2048): (None, 157.0),
    (4096, 4096, 14336): (None, 329.0),
    (512, 4096, 4096): (24.9, 15.7),
    (128, 12288, 2048): (None, 13.3),
    (16, 12288, 2048): (19.8, 12.1),
    (16, 2048, 4096): (9.3, 7.6),
    (1, 4096, 14336): (40.8, 27.3),
}

# Batch, heads, KV heads, length, D, causal: FlashAttention-3 of August 2026, in BF16 and in FP8
_PREFILLS = {
    (1, 8, 2, 128, 128, False): (7.5, 7.2),
    (1, 8, 2, 2048, 128, False): (30.8, 25.6),
    (1, 8, 2, 2048, 128, True): (29.2, 26.6),
    (1, 8, 2, 4096, 128, False): (99.2, 78.9),
    (16, 32, 8, 1024, 128, True): (265.0, 245.0),
    (4, 32, 8, 4096, 128, False): (1507.0, 1177.0),
    (4, 32, 8, 4096, 128, True): (789.0, 637.0),
    (1, 32, 8, 16384, 128, False): (5771.0, 4418.0),
    (1, 32, 8, 16384, 128, True): (2882.0, 2192.0),
    (1, 16, 2, 16384, 256, False): (5356.0, 3440.0),
    (1, 16, 2, 16384, 256, True): (2668.0, 1719.0),
    (4, 64, 8, 4096, 64, True): (1105.0, 1015.0),
    (16, 16, 16, 1024, 80, False): (207.0, 196.0),
}

# Batch, heads, KV heads, length, D: the same, on a cache that is not paged
_DECODES = {
    (1, 32, 8, 32768, 128): (53.8, 33.5),
    (16, 32, 8, 8192, 128): (177.0, 95.9),
    (128, 32, 8, 4096, 128): (699.0, 367.0),
    (1, 16, 2, 32768, 256): (35.4, 26.0),
    (64, 16, 2, 8192, 256): (351.0, 182.0),
}
_PAGES = 16, 128

_PROMPTS = prefill(4, 32, 8, 4096, 128, causal=True)
_STEP = decode(16, 32, 8, 8192, 128)
# A prefill, a chunk of a longer prefill, and many decodes
_MIXED = replace(_PROMPTS, requests=(Requests(1, 2048, 2048), Requests(1, 512, 8192), Requests(64, 1, 4096)))
_FEATURES = (
    replace(_PROMPTS, packed=True),
    replace(_PROMPTS, page=16),
    replace(_PROMPTS, page=24),
    replace(_PROMPTS, softcap=30.0),
    replace(_STEP, page=1),
    replace(_STEP, page=24),
    replace(_MIXED, packed=True, page=16),
)
_FP8_FEATURES = (
    replace(_PROMPTS, formats="MXFP8"),
    replace(_PROMPTS, formats="MXFP8", causal=False),
    *(replace(row, formats="FP8") for row in _FEATURES),
    replace(_STEP, formats="FP8 cache", page=16),
)


def _gemm_group(title: str, *, fp8: bool, blocks: bool = False, floor: Target, goal: Target) -> Group:
    rows = {Gemm(*shape, fp8=fp8, blocks=blocks): times[blocks] for shape, times in _GEMMS.items()}
    large = tuple(row for row in rows if row.m >= 512)
    deepgemm: dict[Workload, float] = {row: time for row, time in rows.items() if time}
    recorded = {"DeepGEMM": deepgemm} if blocks or not fp8 else {}
    return Group(title, tuple(rows), floor, goal, {"M >= 512": large}, recorded)


def _prefill_group(title: str, formats: Formats, *, floor: Target, goal: Target) -> Group:
    fa3 = {
        prefill(*shape[:-1], causal=shape[-1], formats=formats): times[formats == "FP8"]
        for shape, times in _PREFILLS.items()
    }
    wide = tuple(row for row in fa3 if row.dim == 128)
    return Group(title, tuple(fa3), floor, goal, {"D = 128": wide}, {"FA3": dict(fa3.items())})


def _decode_group(title: str, formats: Formats) -> Group:
    fa3 = {
        decode(*shape, page=page, formats=formats): times[formats == "FP8"]
        for shape, times in _DECODES.items()
        for page in _PAGES
    }
    by_page = {f"page {page}": tuple(row for row in fa3 if row.page == page) for page in _PAGES}
    floor, goal = Target(0.9, ("FA3",)), Target(1.1, ("FA3",))
    return Group(title, tuple(fa3), floor, goal, by_page, {"FA3": dict(fa3.items())}, memory_bound=True)


GROUPS = {
    "gemm-bf16": _gemm_group(
        "GEMM, BF16", fp8=False, floor=Target(0.97, ("cuBLAS",)), goal=Target(1.05, ("cuBLAS", "DeepGEMM"))
    ),
    "gemm-fp8": _gemm_group(
        "GEMM, per-tensor FP8", fp8=True, floor=Target(0.97, ("cuBLAS",)), goal=Target(1.05, ("cuBLAS",))
    ),
    "gemm-fp8-block": _gemm_group(
        "GEMM, block-scaled FP8",
        fp8=True,
        blocks=True,
        floor=Target(0.95, ("DeepGEMM",)),
        goal=Target(1.05, ("DeepGEMM",)),
    ),
    "prefill-bf16": _prefill_group(
        "Attention prefill, BF16", "BF16", floor=Target(1.0, ("cuDNN",)), goal=Target(1.05, ("FA3",))
    ),
    "prefill-fp8": _prefill_group(
        "Attention prefill, FP8", "FP8", floor=Target(0.9, ("cuDNN",)), goal=Target(1.15, ("cuDNN", "FA3"))
    ),
    "decode-bf16": _decode_group("Paged decode, BF16", "BF16"),
    "decode-fp8": _decode_group("Paged decode, FP8", "FP8"),
    "features-bf16": Group("Attention's features, BF16", _FEATURES),
    "features-fp8": Group("Attention's features, FP8", _FP8_FEATURES),
}

# FP8 attention's error against context length: the keys, and the limit for each mean of V
ERROR_KEYS = tuple(4**power for power in range(4, 11))
ERROR_LIMITS = {1: 1.5e-2, 0: 3e-2}

CPU_ROWS: tuple[tuple[str, Workload], ...] = (
    ("gemm-bf16", Gemm(256, 1024, 1024)),
    ("gemm-bf16", Gemm(1, 4096, 4096)),
    ("gemm-fp8", Gemm(256, 1024, 1024, fp8=True)),
    ("gemm-fp8", Gemm(1, 4096, 4096, fp8=True)),
    ("prefill-bf16", prefill(1, 8, 2, 512, 128, causal=True)),
    ("prefill-fp8", prefill(1, 8, 2, 512, 128, causal=True, formats="FP8")),
)
