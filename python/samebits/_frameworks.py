"""How the extension reads and allocates arrays through `__dlpack__`. PyTorch takes a faster way, in binding/torch.cpp.

A framework is looked up among the loaded modules and never imported: whoever holds its array has imported it.
"""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A `torch.Tensor`, `numpy.ndarray`, `cupy.ndarray`, `jax.Array`, or another host array with `__dlpack__`."""

DType: TypeAlias = Any
"""A framework's element type, or its name: "bfloat16", "float16", "float32", "float8_e4m3fn" or "float8_e5m2"."""

_DLPACK_VERSION = (1, 0)
_DLPACK_CPU = 1
_NO_STREAM_ORDERING = -1

# NumPy and CuPy get these types from ml_dtypes, and export them only when viewed as integers.
_CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "float8_e8m0fnu": "uint8"}


@dataclass(frozen=True)
class ArraySpec:
    """An array that has no memory. `supports` and `runtime.plan` take it as an aligned array on a GPU.

    Attributes:
        strides: In elements. By default the array is dense.
    """

    shape: Sequence[int]
    dtype: DType
    strides: Sequence[int] | None = None


def spec_of(value: Any) -> ArraySpec | None:
    """That of an `ArraySpec` or of a meta tensor, or else `None`."""
    if _is_tensor(value) and value.is_meta:
        return ArraySpec(value.shape, value.dtype, value.stride())
    return value if isinstance(value, ArraySpec) else None


def shape_only_like(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """A result that is never computed. PyTorch's is a meta tensor, so that the caller's next steps work on it."""
    if not _is_tensor(like):
        return ArraySpec(shape, dtype)
    torch = sys.modules["torch"]
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class Export(NamedTuple):
    """A DLPack capsule, with what to take in place of its element type and its strides."""

    capsule: object
    dtype: str | None = None
    strides: tuple[int, ...] | None = None  # in elements


class Adapter:
    """Any host array with `__dlpack__`. Results come from its array API namespace."""

    mutable = True

    def export(self, array: Array) -> Export:
        if array.__dlpack_device__()[0] != _DLPACK_CPU:
            raise BufferError("on a GPU, only the streams of PyTorch, CuPy and JAX are known: use their from_dlpack")
        return Export(array.__dlpack__(max_version=_DLPACK_VERSION))

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        """A new dense array on the device of `like`."""
        namespace = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
        if not hasattr(namespace, dtype):
            raise TypeError(f"{type(like).__name__} has no array API namespace that can allocate {dtype}; pass out")
        return namespace.empty(shape, dtype=getattr(namespace, dtype), device=like.device)  # type: ignore[union-attr]

    def stream(self, like: Array) -> int | None:
        """The current CUDA stream on the device of `like`. If there is none, a call waits for its own kernels."""
        return None


class _NumPy(Adapter):
    def export(self, array: Array) -> Export:
        numpy = sys.modules["numpy"]
        if isinstance(array, numpy.generic):
            array = numpy.broadcast_to(array, ())  # a scalar, as a read-only array
        array, dtype = _exportable(array)
        return Export(array.__dlpack__(max_version=_DLPACK_VERSION), dtype)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return sys.modules["numpy"].empty(shape, _numpy_dtype(dtype))


class _CuPy(Adapter):
    def export(self, array: Array) -> Export:
        array, dtype = _exportable(array)
        # CuPy's capsule can't be trusted with strides: it divides them by the element's size as unsigned numbers.
        if any(stride % array.itemsize for stride in array.strides):
            raise BufferError(f"its strides in bytes, {array.strides}, are not all multiples of {array.itemsize}")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        with array.device:
            return Export(array.__dlpack__(stream=_NO_STREAM_ORDERING, max_version=_DLPACK_VERSION), dtype, strides)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        try:
            with like.device:
                return sys.modules["cupy"].empty(shape, _numpy_dtype(dtype))
        except ValueError as error:
            if not dtype.startswith("float8"):
                raise
            raise TypeError(
                f"the result is {dtype}, and CuPy has no FP8 types to allocate it in; use PyTorch or JAX for this call"
            ) from error

    def stream(self, like: Array) -> int | None:
        return int(sys.modules["cupy"].cuda.get_current_stream(like.device.id).ptr)


class _Jax(Adapter):
    """JAX shows no stream, and reuses a buffer once its own work on it is done, so both sides of a call must wait."""

    mutable = False

    def export(self, array: Array) -> Export:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise BufferError("it is being traced; call samebits outside jax.jit, jax.grad and jax.vmap")
        return Export(array.block_until_ready().__dlpack__())

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        jax = sys.modules["jax"]
        if dtype.endswith("64") and not jax.config.jax_enable_x64:  # JAX would give 32 bits in their place
            raise TypeError(f"the result is {dtype}, which JAX has only under jax_enable_x64; ask for a 32-bit type")
        # Nothing else has seen this buffer yet, so filling it breaks no promise of immutability.
        return jax.numpy.zeros(shape, dtype, device=next(iter(like.devices())))


_ADAPTERS = (
    ("numpy", "ndarray", _numpy := _NumPy()),
    ("numpy", "generic", _numpy),
    ("cupy", "ndarray", _CuPy()),
    ("jax", "Array", _Jax()),
)
_OTHER = Adapter()


def adapter_for(value: object) -> Adapter | None:
    """The one adapter of this value's framework, or `None` if the value is no array."""
    for module, array_type, adapter in _ADAPTERS:
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            return adapter
    return _OTHER if hasattr(type(value), "__dlpack__") else None


@functools.lru_cache
def dtype_name(dtype: DType) -> str:
    """The name that the frameworks agree on, such as "bfloat16"."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def _exportable(array: Array) -> tuple[Array, str | None]:
    name = dtype_name(array.dtype)
    return (array.view(_CARRIERS[name]), name) if name in _CARRIERS else (array, None)


def _numpy_dtype(name: str) -> DType:
    if name not in _CARRIERS:
        return name
    import ml_dtypes

    return getattr(ml_dtypes, name)
