"""What the library finds on this machine, and compiling kernels ahead of time."""

from dataclasses import dataclass
from typing import NamedTuple

from samebits import _core

DEFAULT_ARCH = "sm_90a"


@dataclass(frozen=True)
class GpuInfo:
    """One GPU. `major` and `minor` are its compute capability.

    If it is `supported`, it runs the kernels of `arch`, which are compiled for `code`. That is `arch` too, or PTX such
    as "compute_80" if they are an older GPU's. Otherwise `error` says why not.
    """

    index: int
    name: str
    major: int
    minor: int
    sms: int
    memory_bytes: int
    supported: bool
    arch: str = ""
    code: str = ""
    error: str = ""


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
    """An architecture that has kernels. It is `tested` if they have been run on such a GPU."""

    name: str
    major: int
    minor: int
    tested: bool
    portable: bool


class Target(NamedTuple):
    """Whose kernels to list, and what to compile them for: a GPU's `arch` and `code`."""

    arch: str
    code: str


class Kernel(NamedTuple):
    """One instantiation of a kernel template. `name` is unique, and safe as a file name."""

    name: str
    header: str
    expression: str


class CompiledKernel(NamedTuple):
    """Machine code or PTX, the compiler's report on it, and whether it came from the disk cache."""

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
    return next((arch for arch in architectures() if arch.name == gpu.arch), None)


def target(gpu: int | None = None) -> Target:
    """That of the GPU with this index. By default it is the first supported GPU's, and without one Hopper's."""
    driver = info().driver
    if gpu is None:
        own = (Target(each.arch, each.code) for each in driver.gpus if each.supported)
        return next(own, Target(DEFAULT_ARCH, DEFAULT_ARCH))
    if gpu not in range(len(driver.gpus)):
        raise ValueError(f"gpu is {gpu!r}, but {driver.error or f'the number of GPUs is {len(driver.gpus)}'}")
    if not driver.gpus[gpu].supported:
        raise _core.UnsupportedError(driver.gpus[gpu].error)
    return Target(driver.gpus[gpu].arch, driver.gpus[gpu].code)


def self_test_operators() -> list[str]:
    """The operators that `self_test` takes. Every other one is made of these."""
    return _core.self_test_operators()


def self_test(operator: str, gpu: int = 0) -> None:
    """Makes the trial of an operator's first use on an untested GPU model, on any GPU and whatever is remembered.

    Raises:
        RuntimeError: If the GPU's result is not the CPU's.
    """
    _core.self_test(operator, gpu)


def compile(kernel: Kernel, arch: str | None = None) -> CompiledKernel:
    """Compiles into the disk cache, unless the kernel is there. Frees the GIL.

    Args:
        arch: Such as "sm_90a", or for PTX "compute_80". It is `target().code` by default.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel is of type {type(kernel).__name__}; it must be a Kernel")
    return CompiledKernel(*_core.compile(*kernel, target().code if arch is None else arch))


def compile_count() -> int:
    """How many kernels this process has compiled. Those read from the disk cache don't count."""
    return _core.compile_count()


def representative_kernels(arch: str) -> list[Kernel]:
    """A set that covers every kernel template, and each of its options at least once."""
    return [Kernel(*fields) for fields in _core.representative_kernels(arch)]
