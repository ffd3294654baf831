"""Score recorded rollouts again, and compare the bits of their log-probabilities."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from rich import progress
from rich.console import Console

from samebits import runtime
from samebits.cli.terminal import console
from samebits.rollouts import Header
from samebits.rollouts.record import DTYPES
from samebits.rollouts.selection import Selection

ERROR_STATUS = 2  # since 1 says that bits differ
_LOG_SECONDS = 15  # between two lines of progress, without a terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="records in JSON lines, or responses of vLLM's server")
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="the language model that computed them")
    add("--device", choices=("cpu", "gpu"), help="default: a supported GPU if there is one")
    add("--sample", type=int, metavar="N", help="check only this many rollouts")
    add("--seed", type=int, default=0, help="chooses the sample; default: %(default)s")
    add("--dtype", choices=DTYPES, help="default: the file's, or float16 for such a checkpoint, or else bfloat16")
    add("--quantize", metavar="FORMAT", help="round the weights to this format, or to 'none'; default: the file's")
    add(
        "--temperature",
        type=float,
        default=1.0,
        metavar="T",
        help="for rollouts that state none; default: 1, which is also right for vLLM's default log-probabilities",
    )


def run(args: argparse.Namespace) -> int:
    errors = console(stderr=True)
    with errors.status("Reading the file"):
        selection = Selection(args.file, args.sample, args.seed, args.temperature)
    with selection:
        from samebits.hf.verification import Verification

        device = _device(args.device)
        errors.print(f"Loading {args.model} on the {'CPU' if device == 'cpu' else 'GPU'}...", soft_wrap=True)
        verification = Verification(_load(args, selection.header, device), selection)
        with _progress(errors, selection.tokens) as advance:
            out = errors if errors.is_terminal and sys.stdout.isatty() else console()  # only `errors` spares its bar
            for tokens, difference in verification:
                if difference:
                    out.print(str(difference), soft_wrap=True)
                advance(tokens)
    for line in verification.summary():
        console().print(line, soft_wrap=True)
    return 1 if verification.differing else 0


def _device(wanted: str | None) -> str:
    import torch

    if wanted == "cpu":
        return "cpu"
    gpus = [gpu for gpu in runtime.info().driver.gpus if gpu.supported]
    if gpus and torch.cuda.is_available():
        return f"cuda:{gpus[0].index}"
    if wanted == "gpu":
        raise RuntimeError("the GPU needs PyTorch with CUDA" if gpus else "there is no supported GPU")
    return "cpu"


def _load(args: argparse.Namespace, header: Header | None, device: str) -> Any:
    from samebits.cli.models import load_patched

    dtype, quantize = (header.dtype, header.quantize) if header else (None, None)
    quantize = None if args.quantize == "none" else args.quantize or quantize
    return load_patched(args.model, device, args.dtype or dtype, quantize)


@contextlib.contextmanager
def _progress(errors: Console, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of tokens just checked."""
    if errors.is_terminal:
        columns = "Scoring", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "speed_estimate_period": 600}
        with progress.Progress(*columns, console=errors, **options) as bar:
            task = bar.add_task("", total=total)
            yield lambda tokens: bar.advance(task, tokens)
        return

    start = last = time.monotonic()
    done = 0

    def log(tokens: int) -> None:
        nonlocal done, last
        done += tokens
        if (now := time.monotonic()) - last >= _LOG_SECONDS:
            last, left = now, timedelta(seconds=round((now - start) * (total - done) / done))
            errors.print(f"{done:,} of {total:,} tokens, with about {left} to go")

    errors.print(f"Scoring {total:,} tokens...")
    yield log
