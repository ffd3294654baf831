"""Compile kernels ahead of time. No GPU is needed."""

import argparse
import tempfile
from pathlib import Path

from samebits import runtime
from samebits.cli.compiling import compile_all
from samebits.cli.terminal import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="the kernels of this model when patched; default: a representative set",
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16", help="default: %(default)s")
    names = ", ".join(arch.name for arch in runtime.architectures())
    parser.add_argument(
        "--arch",
        help=f"{names}, or for PTX such as compute_80; default: that of this machine's GPU, or {runtime.DEFAULT_ARCH}",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="also write NAME.cubin or NAME.ptx, and NAME.log, for each kernel"
    )


def run(args: argparse.Namespace) -> int:
    arch, code = runtime.target() if args.arch is None else _named_target(args.arch)
    if args.model is None:
        kernels = runtime.representative_kernels(arch)
    else:
        from samebits import hf
        from samebits.cli.models import load_without_weights

        kernels = hf.model_kernels(load_without_weights(args.model, args.dtype), arch=arch)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    compiled = compile_all(kernels, code)
    if args.out:
        for kernel, result in compiled.items():
            suffix, image = ("cubin", result.cubin) if code == arch else ("ptx", result.cubin.rstrip(b"\0"))
            (args.out / f"{kernel.name}.{suffix}").write_bytes(image)
            (args.out / f"{kernel.name}.log").write_text(result.log)
    for kernel, result in compiled.items():
        if not result.cached and not runtime.compile(kernel, code).cached:
            raise RuntimeError(f"the kernels were compiled but not stored: {_why_not_stored(len(result.cubin))}")
    cached = sum(result.cached for result in compiled.values())
    console().print(f"{len(compiled)} kernels for {code}: {len(compiled) - cached} compiled, {cached} from the cache.")
    return 0


def _named_target(code: str) -> runtime.Target:
    """Only the portable kernels run from PTX."""
    every = runtime.architectures()
    archs = {arch.name: arch.name for arch in every}
    archs |= {f"compute_{arch.major}{arch.minor}": arch.name for arch in every if arch.portable}
    if code not in archs:
        raise ValueError(f"--arch is {code}; it must be one of {', '.join(archs)}")
    return runtime.Target(archs[code], code)


def _why_not_stored(size: int) -> str:
    """The library goes on without its cache and keeps no reason, so this tries a write of the same size."""
    if not (folder := runtime.info().cache_folder):
        return "there is no cache folder; set SAMEBITS_CACHE_DIR"
    advice = "set SAMEBITS_CACHE_DIR to a private folder that can be written"
    try:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(size))
    except OSError as error:
        return f"can't write to {folder!r}: {error.strerror}; {advice}"
    return f"the cache in {folder!r} did not keep them; {advice}"
