"""Compile kernels ahead of time. No GPU is needed."""

import argparse
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from samebits import runtime
from samebits.cli.terminal import console, track

ARCH = runtime.DEFAULT_ARCH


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
    cached = sum(result.cached for result in compiled.values())
    console().print(
        f"{len(compiled)} kernels for {args.arch}: {len(compiled) - cached} compiled, {cached} from the cache."
    )
    return 0


def compile_all(kernels: Iterable[runtime.Kernel], arch: str = ARCH) -> dict[runtime.Kernel, runtime.CompiledKernel]:
    unique = list(dict.fromkeys(kernels))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        results = pool.map(lambda kernel: runtime.compile(kernel, arch), unique)
        return dict(zip(unique, track(results, "Compiling kernels", len(unique)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for all the rest
