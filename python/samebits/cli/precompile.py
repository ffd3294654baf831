"""Compile kernels ahead of time. No GPU is needed."""

import argparse
import tempfile
from pathlib import Path

from samebits import runtime
from samebits.cli.compiling import ARCH, compile_all
from samebits.cli.terminal import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="the kernels of this model when patched; default: a representative set",
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16", help="default: %(default)s")
    parser.add_argument("--arch", default=ARCH, help="sm_90a, sm_100a or sm_103a; default: %(default)s")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write NAME.cubin and NAME.log for each kernel")


def run(args: argparse.Namespace) -> int:
    kernels = runtime.representative_kernels(args.arch)  # refuses an architecture that has none
    if args.model is not None:
        if args.arch != ARCH:
            raise ValueError(f"--arch is {args.arch}, but --model lists kernels only for {ARCH}")
        from samebits import hf
        from samebits.cli.models import load_without_weights

        kernels = hf.model_kernels(load_without_weights(args.model, args.dtype))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    compiled = compile_all(kernels, args.arch)
    if args.out:
        for kernel, result in compiled.items():
            (args.out / f"{kernel.name}.cubin").write_bytes(result.cubin)
            (args.out / f"{kernel.name}.log").write_text(result.log)
    for kernel, result in compiled.items():
        if not result.cached and not runtime.compile(kernel, args.arch).cached:
            raise RuntimeError(f"the kernels were compiled but not stored: {_why_not_stored(len(result.cubin))}")
    cached = sum(result.cached for result in compiled.values())
    console().print(
        f"{len(compiled)} kernels for {args.arch}: {len(compiled) - cached} compiled, {cached} from the cache."
    )
    return 0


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
