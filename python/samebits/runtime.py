"""What the library finds on this machine, and compiling kernels ahead of time. Nothing here needs a GPU.

The queries take shapes and type names, such as "bfloat16" or "float8_e4m3fn", and assume dense, aligned arrays.
One that takes no `arch` has the same answer for every architecture.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samebits import _core
from samebits._operators import Activation, Tuning

DEFAULT_ARCH = "sm_90a"


@dataclass(frozen=True)
class GpuInfo:
    """One GPU. `major` and `minor` are its compute capability.

    It is `supported` if the library has kernels for it, and they are tested or SAMEBITS_ALLOW_UNTESTED is 1.
    """

    index: int
    name: str
    major: int
    minor: int
    sms: int
    memory_bytes: int
    supported: bool


@dataclass(frozen=True)
class DriverInfo:
    """The CUDA driver. Without a usable one, `version` is empty and `error` says why."""

    version: str
    gpus: tuple[GpuInfo, ...]
    error: str


@dataclass(frozen=True)
class NvrtcInfo:
    """The run-time compiler. Without a usable one, `version` is empty and `error` says why."""

    version: str
    path: str
    error: str


@dataclass(frozen=True)
class CpuInfo:
    """The CPU back end. `instruction_set` is "avx2" or "portable"."""

    threads: int
    instruction_set: str


@dataclass(frozen=True)
class Info:
    """The library and the machine. `cache_folder` is empty if the environment names no place for compiled kernels."""

    version: str
    numerics_version: int
    driver: DriverInfo
    nvrtc: NvrtcInfo
    cpu: CpuInfo
    cache_folder: str


class Architecture(NamedTuple):
    """An architecture that has kernels. It is `tested` if they have been run, and not only compiled."""

    name: str
    major: int
    minor: int
    tested: bool


class Kernel(NamedTuple):
    """One instantiation of a kernel template. `name` is unique, and safe as a file name."""

    name: str
    header: str
    expression: str


class CompiledKernel(NamedTuple):
    """Machine code, the compiler's report on it, and whether it came from the disk cache."""

    cubin: bytes
    log: str
    cached: bool


def info() -> Info:
    """Describes the machine. What is missing is reported, not raised, and no CUDA context is created."""
    driver_version, gpus, driver_error = _core.driver_info()
    return Info(
        version=_core.version,
        numerics_version=_core.numerics_version,
        driver=DriverInfo(driver_version, tuple(GpuInfo(*gpu) for gpu in gpus), driver_error),
        nvrtc=NvrtcInfo(*_core.nvrtc_info()),
        cpu=CpuInfo(*_core.cpu_info()),
        cache_folder=_core.cache_folder(),
    )


def architectures() -> list[Architecture]:
    """Every architecture that has kernels."""
    return [Architecture(*row) for row in _core.architectures()]


def architecture_of(gpu: GpuInfo) -> Architecture | None:
    """The architecture whose kernels this GPU runs, if there is one."""
    return next((arch for arch in architectures() if (arch.major, arch.minor) == (gpu.major, gpu.minor)), None)


def compile(kernel: Kernel, arch: str) -> CompiledKernel:
    """Compiles for an architecture such as "sm_90a" into the disk cache, unless the kernel is there. Frees the GIL."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel is of type {type(kernel).__name__}; it must be a Kernel")
    return CompiledKernel(*_core.compile(*kernel, arch))


def compile_count() -> int:
    """How many kernels this process has compiled. Those read from the disk cache don't count."""
    return _core.compile_count()


def representative_kernels(arch: str) -> list[Kernel]:
    """A set that covers every kernel template, and each of its options at least once."""
    return _kernels(_core.representative_kernels(arch))


def gemm_kernels(
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    dtype: str,
    *,
    b_dtype: str | None = None,
    out_dtype: str | None = None,
    b_transposed: bool = False,
    a_format: str | None = None,
    b_format: str | None = None,
    activation: str | Activation | None = None,
    residual_dtype: str | None = None,
    out_format: str | None = None,
    measure: bool = True,
    grouped: bool = False,
    tuning: Tuning | None = None,
    arch: str = DEFAULT_ARCH,
) -> list[Kernel]:
    """Every kernel that `gemm`, or if `grouped` then `grouped_gemm`, may run for these operands, at any M.

    Shapes are those of the values. `b_dtype` defaults to `dtype`, and an FP4 format overrides its operand's type.
    `b_transposed` says that `b [..., N, K]` is a view of a dense `[..., K, N]` array. An FP8 operand's format defaults
    to "fp8_tensor". `residual_dtype` says that there is a dense residual. `measure` is false if `quantize_scale` is
    given.
    """
    operands = a_shape, b_shape, dtype, b_dtype or dtype, out_dtype, b_transposed, a_format, b_format
    return _kernels(
        _core.plan_gemm(*operands, activation, residual_dtype, out_format, measure, grouped, tuning, arch)[0]
    )


def gemm_workspace_bytes(
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    dtype: str,
    *,
    b_dtype: str | None = None,
    b_transposed: bool = False,
    a_format: str | None = None,
    b_format: str | None = None,
    activation: str | Activation | None = None,
    out_format: str | None = None,
    measure: bool = True,
    grouped: bool = False,
    tuning: Tuning | None = None,
) -> int:
    """The scratch memory that the call takes from the framework on a GPU. See `gemm_kernels`. A residual adds none."""
    operands = a_shape, b_shape, dtype, b_dtype or dtype, None, b_transposed, a_format, b_format
    return _core.plan_gemm(*operands, activation, None, out_format, measure, grouped, tuning, DEFAULT_ARCH)[1]


def moe_kernels(
    w_gate_up_shape: Sequence[int],
    w_down_shape: Sequence[int],
    dtype: str,
    *,
    w_dtype: str | None = None,
    x_format: str | None = None,
    w_format: str | None = None,
    w_transposed: bool = False,
    activation: str | Activation | None = "swiglu",
    hidden_scale: bool = False,
    ids_dtype: str = "int64",
    out_dtype: str | None = None,
    arch: str = DEFAULT_ARCH,
) -> list[Kernel]:
    """Every kernel that `moe` may run for these experts, with any tokens and top_k.

    The types and formats of `x` and of both weights are given as for `gemm_kernels`. `hidden_scale` says that the call
    has one.
    """
    operands = w_gate_up_shape, w_down_shape, dtype, w_dtype or dtype, x_format, w_format, w_transposed
    return _kernels(_core.plan_moe((1, 1), *operands, activation, hidden_scale, ids_dtype, out_dtype, arch)[0])


def moe_workspace_bytes(
    ids_shape: Sequence[int],
    w_gate_up_shape: Sequence[int],
    w_down_shape: Sequence[int],
    dtype: str,
    *,
    w_dtype: str | None = None,
    x_format: str | None = None,
    w_format: str | None = None,
    w_transposed: bool = False,
    activation: str | Activation | None = "swiglu",
    hidden_scale: bool = False,
) -> int:
    """The scratch memory that `moe` takes from the framework on a GPU, for ids of `[tokens, top_k]`."""
    operands = w_gate_up_shape, w_down_shape, dtype, w_dtype or dtype, x_format, w_format, w_transposed
    return _core.plan_moe(ids_shape, *operands, activation, hidden_scale, "int64", None, DEFAULT_ARCH)[1]


def attention_kernels(
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    dtype: str,
    *,
    k_dtype: str | None = None,
    v_dtype: str | None = None,
    out_dtype: str | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    sequences: int | None = None,
    max_pages: int | None = None,
    mxfp8: bool = False,
    head_scales: bool = False,
    arch: str = DEFAULT_ARCH,
) -> list[Kernel]:
    """Every kernel that `attention` may run for these operands, at any batch size, length and mask.

    `k_dtype` and `v_dtype` default to `dtype`. A shape of three axes is packed, and a packed `q` needs the number of
    `sequences`. `max_pages`, the width of the page table, says that `k` and `v` are paged. `mxfp8` says that the FP8
    operands have that format, and `head_scales` that an FP8 `q` has a scale for each head.
    """
    operands = q_shape, k_shape, v_shape, dtype, k_dtype or dtype, v_dtype or dtype
    plan = _core.plan_attention(
        *operands, out_dtype, return_lse, softcap, sequences, max_pages, mxfp8, head_scales, arch
    )
    return _kernels(plan[0])


def attention_workspace_bytes(
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    dtype: str,
    *,
    k_dtype: str | None = None,
    v_dtype: str | None = None,
    out_dtype: str | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    sequences: int | None = None,
    max_pages: int | None = None,
    mxfp8: bool = False,
    head_scales: bool = False,
) -> int:
    """The most scratch memory that `attention` takes from the framework on a GPU. See `attention_kernels`."""
    operands = q_shape, k_shape, v_shape, dtype, k_dtype or dtype, v_dtype or dtype
    return _core.plan_attention(
        *operands, out_dtype, return_lse, softcap, sequences, max_pages, mxfp8, head_scales, DEFAULT_ARCH
    )[1]


def gdn_decode_kernels(
    q_shape: Sequence[int], v_shape: Sequence[int], dtype: str, state_dtype: str, *, snapshots: bool = False
) -> list[Kernel]:
    """Every kernel that `gdn_decode` may run for these operands, at any batch size and length."""
    return _kernels(_core.plan_gdn(False, q_shape, v_shape, dtype, state_dtype, 1, snapshots, DEFAULT_ARCH)[0])


def gdn_prefill_kernels(
    q_shape: Sequence[int], v_shape: Sequence[int], dtype: str, state_dtype: str, *, arch: str = DEFAULT_ARCH
) -> list[Kernel]:
    """Every kernel that `gdn_prefill` may run for these operands, at any batch size and length."""
    return _kernels(_core.plan_gdn(True, q_shape, v_shape, dtype, state_dtype, 1, False, arch)[0])


def gdn_prefill_workspace_bytes(q_shape: Sequence[int], v_shape: Sequence[int], *, sequences: int | None = None) -> int:
    """The scratch memory that `gdn_prefill` takes from the framework on a GPU. Packed shapes need `sequences`."""
    return _core.plan_gdn(True, q_shape, v_shape, "bfloat16", "float32", sequences, False, DEFAULT_ARCH)[1]


def causal_conv1d_kernels(
    channels: int,
    width: int,
    dtype: str,
    *,
    weight_dtype: str | None = None,
    activation: str | None = None,
    history: int | None = None,
) -> list[Kernel]:
    """Every kernel that `causal_conv1d` may run on contiguous operands. `history` is the state's last extent."""
    return _kernels(_core.plan_causal_conv1d(channels, width, dtype, weight_dtype or dtype, activation, history))


def quantize_kernels(
    dtype: str, *, format: str = "fp8_tensor", element: str = "e4m3", measure: bool = True
) -> list[Kernel]:
    """Every kernel that `quantize` may run on this type, at any shape. `measure` is false if the scale is given."""
    return _kernels(_core.plan_quantize((2, 2), dtype, format, -1, element, measure)[0])


def quantize_workspace_bytes(
    shape: Sequence[int], dtype: str, *, format: str = "fp8_tensor", axis: int = -1, measure: bool = True
) -> int:
    """The scratch memory that `quantize` takes from the framework on a GPU."""
    return _core.plan_quantize(shape, dtype, format, axis, "e4m3", measure)[1]


def row_kernels(
    operator: str,
    length: int,
    dtype: str,
    *,
    out_dtype: str | None = None,
    weight_dtype: str | None = None,
    gate_dtype: str | None = None,
    residual_dtype: str | None = None,
    activation: str | Activation | None = None,
    index: bool = False,
    k: int = 1,
) -> list[Kernel]:
    """Every kernel that a row operator, such as "rms_norm" or "sample", may run on any number of dense rows.

    A type for the weight, gate or residual says that `rms_norm` has one, and `index` that `log_softmax` has one.
    """
    types = dtype, out_dtype, weight_dtype, gate_dtype, residual_dtype
    return _kernels([_core.plan_rows(operator, length, *types, activation, index, k)])


def scan_kernels(
    dtype: str,
    *,
    op: str = "sum",
    reverse: bool = False,
    offsets: bool = False,
    keys: bool = False,
    out_dtype: str | None = None,
) -> list[Kernel]:
    """Every kernel that `scan` may run on this type, at any shape. `offsets` and `keys` say if it is given them."""
    return _kernels(_core.plan_scan((2,), dtype, op, -1, reverse, offsets, keys, out_dtype)[0])


def scan_workspace_bytes(
    shape: Sequence[int],
    dtype: str,
    *,
    axis: int = -1,
    offsets: bool = False,
    keys: bool = False,
    out_dtype: str | None = None,
) -> int:
    """The scratch memory that `scan` takes from the framework on a GPU."""
    return _core.plan_scan(shape, dtype, "sum", axis, False, offsets, keys, out_dtype)[1]


def _kernels(fields: list[tuple[str, str, str]]) -> list[Kernel]:
    return [Kernel(*each) for each in fields]
