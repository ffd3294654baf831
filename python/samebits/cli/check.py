"""Try the promises and the accuracy limits on this machine."""

import argparse
import importlib.util

from rich import box
from rich.table import Table
from rich.text import Text

from samebits import check, runtime
from samebits.cli.terminal import console, track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "gpu"), help="check this kind alone")
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", help="check this language model, patched, instead")


def run(args: argparse.Namespace) -> int:
    gpus, unchecked = _gpus() if args.device != "cpu" else ([], [])
    backends: list[check.Backend] = gpus if args.device == "gpu" else [check.Cpu(), *gpus]
    if args.model is not None and gpus:
        backends = gpus  # a model that needs a GPU would take hours on the CPU
    if not backends:
        raise RuntimeError(" ".join(unchecked) or "there is no GPU")

    out, findings = console(), []
    for backend in backends:
        table = Table("Operator", "Promise", "Type", "", "", title=backend.name, box=box.SIMPLE_HEAD)
        trials = check.trials(backend) if args.model is None else _model_trials(args.model, backend)
        for trial in track(trials, f"Checking the {backend.name}"):
            findings.append(finding := trial.run())
            verdict = Text("ok", "green") if finding.passed else Text("MISSED", "bold red")
            table.add_row(trial.operator, trial.promise, trial.element, verdict, finding.detail)
        out.print(table)
    for line in unchecked:
        out.print(line, style="yellow")
    missed = sum(not finding.passed for finding in findings)
    out.print(f"{missed} of {len(findings)} checks missed." if missed else f"All {len(findings)} checks passed.")
    return 1 if missed else 0


def _model_trials(name: str, backend: check.Backend) -> list[check.Trial]:
    from samebits.check.model import trials
    from samebits.cli.models import batch_sizes, load_generator, patch_on

    model = load_generator(name, stock=False)
    return trials(model, patch_on(model, backend.device), batch_sizes(backend.device))


def _gpus() -> tuple[list[check.Backend], list[str]]:
    """The GPUs that can be checked, and a line about each of the others."""
    backends: list[check.Backend] = []
    unchecked = []
    for gpu in runtime.info().driver.gpus:
        if gpu.supported and _torch_has_cuda():
            from samebits.check.gpu import Gpu

            backends.append(Gpu(gpu.index))
        else:
            why = "that needs PyTorch with CUDA to hold the arrays" if gpu.supported else "it has no kernels"
            unchecked.append(f"GPU {gpu.index} ({gpu.name}) was not checked: {why}.")
    return backends, unchecked


def _torch_has_cuda() -> bool:
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())
