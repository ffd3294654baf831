from collections.abc import Sequence
from typing import Any, TypeAlias

_Kernel: TypeAlias = tuple[str, str, str]
_Plan: TypeAlias = tuple[list[_Kernel], int]

version: str
numerics_version: int

class UnsupportedError(ValueError, RuntimeError): ...

def gdn(
    prefill: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    a_log: Any,
    dt_bias: Any,
    offsets: Any,
    slots: Any,
    has_state: Any,
    snapshots: Any,
    snapshot_slots: Any,
    update_state: Any,
    l2norm: Any,
    scale: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def causal_conv1d(
    x: Any,
    weight: Any,
    state: Any,
    bias: Any,
    activation: Any,
    offsets: Any,
    slots: Any,
    has_state: Any,
    snapshots: Any,
    snapshot_slots: Any,
    update_state: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def plan_gdn(
    prefill: Any, q_shape: Any, v_shape: Any, dtype: Any, state_dtype: Any, sequences: Any, snapshots: Any, arch: str, /
) -> _Plan: ...
def plan_causal_conv1d(
    channels: Any, width: Any, dtype: Any, weight_dtype: Any, activation: Any, history: Any, /
) -> list[_Kernel]: ...
def gemm(
    a: Any,
    b: Any,
    alpha: float,
    bias: Any,
    activation: Any,
    residual: Any,
    out_dtype: Any,
    out_format: str | None,
    quantize_scale: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def grouped_gemm(
    a: Any,
    b: Any,
    offsets: Any,
    alpha: float,
    bias: Any,
    activation: Any,
    residual: Any,
    out_dtype: Any,
    out_format: str | None,
    quantize_scale: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def moe(
    x: Any,
    w_gate_up: Any,
    w_down: Any,
    expert_ids: Any,
    expert_weights: Any,
    activation: Any,
    gate_up_bias: Any,
    down_bias: Any,
    hidden_scale: Any,
    out_dtype: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    align: str,
    scale: float | None,
    sinks: Any,
    softcap: float | None,
    q_offsets: Any,
    kv_offsets: Any,
    q_lens: Any,
    kv_lens: Any,
    page_table: Any,
    q_starts: Any,
    kv_starts: Any,
    kv_positions: Any,
    max_q_len: int | None,
    out_dtype: Any,
    out_scale: Any,
    return_lse: bool,
    return_amax: bool,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def quantize(x: Any, format: str, axis: int, scale: Any, element: str, /) -> tuple[Any, Any, Any]: ...
def dequantize(x: Any, out_dtype: Any, out: Any, /) -> Any: ...
def rms_norm(
    x: Any,
    weight: Any,
    eps: float,
    weight_offset: float,
    gate: Any,
    residual: Any,
    residual_out: Any,
    out_dtype: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def activation(x: Any, kind: Any, out_dtype: Any, out: Any, tuning: Any, /) -> Any: ...
def softmax(x: Any, temperature: Any, out_dtype: Any, out: Any, tuning: Any, /) -> Any: ...
def log_softmax(x: Any, temperature: Any, index: Any, out_dtype: Any, out: Any, tuning: Any, /) -> Any: ...
def top_k(x: Any, k: int, index_dtype: Any, tuning: Any, /) -> tuple[Any, Any]: ...
def sample(
    logits: Any,
    seeds: Any,
    positions: Any,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    return_logprobs: bool,
    index_dtype: Any,
    tuning: Any,
    /,
) -> Any: ...
def plan_rows(
    operator: str,
    length: int,
    dtype: str,
    out_dtype: str | None,
    weight_dtype: str | None,
    gate_dtype: str | None,
    residual_dtype: str | None,
    activation: Any,
    index: bool,
    k: int,
    /,
) -> _Kernel: ...
def scan(
    x: Any,
    op: str,
    axis: int,
    exclusive: bool,
    reverse: bool,
    init: Any,
    offsets: Any,
    keys: Any,
    out_dtype: Any,
    out: Any,
    tuning: Any,
    /,
) -> Any: ...
def driver_info() -> tuple[str, list[tuple[int, str, int, int, int, int, bool]], str]: ...
def nvrtc_info() -> tuple[str, str, str]: ...
def cpu_info() -> tuple[int, str]: ...
def architectures() -> list[tuple[str, int, int, bool]]: ...
def cache_folder() -> str: ...
def set_nvrtc_hint(folder: str, /) -> None: ...
def compile(name: str, header: str, expression: str, arch: str, /) -> tuple[bytes, str, bool]: ...
def compile_count() -> int: ...
def representative_kernels(arch: str, /) -> list[_Kernel]: ...
def plan_gemm(
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    dtype: str,
    b_dtype: str,
    out_dtype: str | None,
    b_transposed: bool,
    a_format: str | None,
    b_format: str | None,
    activation: Any,
    residual_dtype: str | None,
    out_format: str | None,
    measure: bool,
    grouped: bool,
    tuning: Any,
    arch: str,
    /,
) -> _Plan: ...
def plan_moe(
    ids_shape: Sequence[int],
    w_gate_up_shape: Sequence[int],
    w_down_shape: Sequence[int],
    dtype: str,
    w_dtype: str,
    x_format: str | None,
    w_format: str | None,
    w_transposed: bool,
    activation: Any,
    hidden_scale: bool,
    ids_dtype: str,
    out_dtype: str | None,
    arch: str,
    /,
) -> _Plan: ...
def plan_attention(
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    dtype: str,
    k_dtype: str,
    v_dtype: str,
    out_dtype: str | None,
    return_lse: bool,
    softcap: float | None,
    sequences: int | None,
    max_pages: int | None,
    mxfp8: bool,
    head_scales: bool,
    arch: str,
    /,
) -> _Plan: ...
def plan_quantize(
    shape: Sequence[int], dtype: str, format: str, axis: int, element: str, measure: bool, /
) -> _Plan: ...
def plan_scan(
    shape: Sequence[int],
    dtype: str,
    op: str,
    axis: int,
    reverse: bool,
    offsets: bool,
    keys: bool,
    out_dtype: str | None,
    /,
) -> _Plan: ...
