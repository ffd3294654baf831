"""Time the kernels beside cuBLAS and cuDNN; without a GPU, time the CPU back end."""

import argparse
import contextlib
import importlib.metadata
import platform
from pathlib import Path

from samebits import runtime
from samebits.bench.report import Entry, Report, Row, describe
from samebits.bench.table import tables
from samebits.bench.workloads import CPU_ROWS, GROUPS, OURS, RECORDED_ON, Workload
from samebits.cli.precompile import ARCH, compile_all
from samebits.cli.terminal import console, track

HOST = "host"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*GROUPS, HOST]
    parser.add_argument("--groups", nargs="+", choices=names, default=names, metavar="G", help="any of %(choices)s")
    parser.add_argument("--rows", nargs="+", default=[""], metavar="TEXT", help="the rows whose names contain any TEXT")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("samebits-bench"),
        metavar="DIR",
        help="where bench.json and bench.png go; default: %(default)s",
    )
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="run nothing: draw the tables and plot of a report")


def run(args: argparse.Namespace) -> int:
    from samebits.bench.plot import plot

    saved, picture = args.out / "bench.json", args.out / "bench.png"
    gpu = next((gpu for gpu in runtime.info().driver.gpus if gpu.supported), None)
    if args.redraw:
        report = Report.load(args.redraw)
    elif gpu:
        report = _run_gpu(gpu, args, saved)
    else:
        report = _run_cpu(args)

    out = console()
    for table in tables(report):
        out.print(table)
    written = []
    if not args.redraw:
        report.save(saved)
        written.append(saved)
    if report.rows or report.cpu:
        plot(report, picture)
        written.append(picture)
    if written:
        out.print(f"Wrote {' and '.join(map(str, written))}", soft_wrap=True)
    return 1 if report.failed else 0


def _select(rows: list[tuple[str, Workload]], args: argparse.Namespace) -> list[tuple[str, Workload]]:
    rows = [(group, row) for group, row in rows if group in args.groups]
    for text in args.rows:
        if text and not any(text in row.name for _, row in rows):
            raise ValueError(f"no row matches {text!r} among: {', '.join(dict.fromkeys(row.name for _, row in rows))}")
    return [(group, row) for group, row in rows if any(text in row.name for text in args.rows)]


def _run_cpu(args: argparse.Namespace) -> Report:
    from samebits.bench import cpu

    rows = _select(list(CPU_ROWS), args)
    if not rows:
        raise ValueError("host cost is that of a GPU call, and there is no supported GPU")
    console().print("There is no supported GPU, so this times the CPU back end on small shapes.")
    info = runtime.info()
    machine = {
        "device": f"CPU ({platform.machine()}, {info.cpu.instruction_set}, {info.cpu.threads} threads)",
        "samebits": info.version,
    }
    return Report(machine, cpu=[cpu.measure(row) for _, row in track(rows, "Timing")])


def _run_gpu(gpu: runtime.GpuInfo, args: argparse.Namespace, saved: Path) -> Report:
    rows = _select([(name, row) for name, group in GROUPS.items() for row in group.rows], args)

    import torch

    from samebits.bench import host

    if not torch.cuda.is_available():
        raise RuntimeError(f"the peers need PyTorch with CUDA, and this one can't use the {gpu.name}")
    torch.cuda.set_device(gpu.index)
    report = Report(_machine(gpu))
    report.save(saved)
    with contextlib.suppress(RuntimeError):  # a row that needs the kernel reports the error
        compile_all(kernel for _, row in rows for kernel in row.kernels)
    if HOST in args.groups:
        report.host = list(track(host.costs(ARCH), "Timing the host"))
    for group, row in track(rows, "Timing"):
        report.rows.append(_race(group, row, gpu))
        report.save(saved)  # an interrupted run keeps its rows
    return report


def _race(group: str, workload: Workload, gpu: runtime.GpuInfo) -> Row:
    from samebits.bench.contest import Contest

    try:
        entries = Contest(workload).race()
    except RuntimeError as error:  # out of memory, or a fault that has left the GPU unusable
        entries = {OURS: Entry(failure=describe(error))}
    for peer, times in GROUPS[group].recorded.items():
        if gpu.name == RECORDED_ON and workload in times:
            entries[peer] = Entry(times[workload], recorded=True)
    return Row(group, workload.name, workload.multiply_adds, entries)


def _machine(gpu: runtime.GpuInfo) -> dict[str, str]:
    import torch

    info = runtime.info()
    peers = "nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-cudnn-frontend"
    installed = (found for peer in peers for found in importlib.metadata.distributions(name=peer))
    return {
        "device": gpu.name,
        "SMs": str(gpu.sms),
        "samebits": info.version,
        "driver CUDA": info.driver.version,
        "NVRTC": info.nvrtc.version,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        **{package.name: package.version for package in installed},
    }
