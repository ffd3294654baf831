"""What the benchmark runs, and the targets that it holds the results to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from samebits import runtime


@dataclass(frozen=True)
class Gemm:
    """`[m, k] @ [n, k].T` with BF16 output."""

    m: int
    n: int
    k: int
    fp8: bool = False

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def multiply_adds(self) -> int:
        return self.m * self.n * self.k

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.m, self.k), (self.n, self.k)

    @property
    def kernels(self) -> list[runtime.Kernel]:
        a, b = self.input_shapes
        return runtime.gemm_kernels(a, b, _dtype(self.fp8))


@dataclass(frozen=True)
class Prefill:
    """Self-attention over `batch` sequences of `length` tokens, with BF16 output."""

    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int
    causal: bool = False
    fp8: bool = False

    @property
    def name(self) -> str:
        return f"B{self.batch} H{self.heads}/{self.kv_heads} S{self.length} D{self.dim}" + " causal" * self.causal

    @property
    def multiply_adds(self) -> int:
        """A causal mask counts as half the work, as in FlashAttention's figures."""
        return self.batch * self.heads * self.length**2 * self.dim * (1 if self.causal else 2)

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple((self.batch, self.length, h, self.dim) for h in (self.heads, self.kv_heads, self.kv_heads))

    @property
    def kernels(self) -> list[runtime.Kernel]:
        q, k, v = self.input_shapes
        return runtime.attention_kernels(q, k, v, _dtype(self.fp8))


def _dtype(fp8: bool) -> str:
    return "float8_e4m3fn" if fp8 else "bfloat16"


Workload = Gemm | Prefill

OURS = "samebits"
WORST_ROW_SHARE = 0.85  # no single row may fall under this share of its group's floor
RECORDED_ON = "NVIDIA H100 80GB HBM3"


@dataclass(frozen=True)
class Target:
    """The best of these peers' times over ours should reach `ratio`, as a geometric mean over the rows."""

    ratio: float
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Group:
    title: str
    rows: tuple[Workload, ...]
    floor: Target
    goal: Target
    subsets: Mapping[str, tuple[Workload, ...]] = field(default_factory=dict)  # summarized beside the whole group
    # Peers that must be built from source. Their microseconds were taken with the same method, on RECORDED_ON.
    recorded: Mapping[str, Mapping[Workload, float]] = field(default_factory=dict)


# M, N, K: DeepGEMM 2.6.1 in BF16
_GEMMS = {
    (8192, 8192, 8192): None,
    (4096, 4096, 4096): 176.0,
    (4096, 7168, 2048): None,
    (4096, 12288, 2048): None,
    (4096, 4096, 14336): None,
    (512, 4096, 4096): 24.9,
    (128, 12288, 2048): None,
    (16, 12288, 2048): 19.8,
    (16, 2048, 4096): 9.3,
    (1, 4096, 14336): 40.8,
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
    (4, 64, 8, 4096, 64, True): (1105.0, 1015.0),
    (16, 16, 16, 1024, 80, False): (207.0, 196.0),
}


def _gemm_group(title: str, *, fp8: bool, floor: Target, goal: Target) -> Group:
    rows = {Gemm(*shape, fp8=fp8): time for shape, time in _GEMMS.items()}
    large = tuple(row for row in rows if row.m >= 512)
    deepgemm: dict[Workload, float] = {row: time for row, time in rows.items() if time}
    return Group(title, tuple(rows), floor, goal, {"M >= 512": large}, {} if fp8 else {"DeepGEMM": deepgemm})


def _prefill_group(title: str, *, fp8: bool, floor: Target, goal: Target) -> Group:
    rows = [Prefill(*shape, fp8=fp8) for shape in _PREFILLS]
    wide = tuple(row for row in rows if row.dim == 128)
    fa3: dict[Workload, float] = {row: times[fp8] for row, times in zip(rows, _PREFILLS.values(), strict=True)}
    return Group(title, tuple(rows), floor, goal, {"D = 128": wide}, {"FA3": fa3})


GROUPS = {
    "gemm-bf16": _gemm_group(
        "GEMM, BF16", fp8=False, floor=Target(0.97, ("cuBLAS",)), goal=Target(1.05, ("cuBLAS", "DeepGEMM"))
    ),
    "gemm-fp8": _gemm_group(
        "GEMM, per-tensor FP8", fp8=True, floor=Target(0.97, ("cuBLAS",)), goal=Target(1.05, ("cuBLAS",))
    ),
    "prefill-bf16": _prefill_group(
        "Attention prefill, BF16", fp8=False, floor=Target(1.0, ("cuDNN",)), goal=Target(1.05, ("FA3",))
    ),
    "prefill-fp8": _prefill_group(
        "Attention prefill, FP8", fp8=True, floor=Target(0.9, ("cuDNN",)), goal=Target(1.15, ("cuDNN", "FA3"))
    ),
}

CPU_ROWS: tuple[tuple[str, Workload], ...] = (
    ("gemm-bf16", Gemm(256, 1024, 1024)),
    ("gemm-bf16", Gemm(1, 4096, 4096)),
    ("gemm-fp8", Gemm(256, 1024, 1024, fp8=True)),
    ("gemm-fp8", Gemm(1, 4096, 4096, fp8=True)),
    ("prefill-bf16", Prefill(1, 8, 2, 512, 128, causal=True)),
    ("prefill-fp8", Prefill(1, 8, 2, 512, 128, causal=True, fp8=True)),
)
