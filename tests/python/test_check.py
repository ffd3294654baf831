"""`samebits check` passes on the real operators, and each of its trials catches the fault that it is for."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import samebits as sb
from samebits import check, runtime
from samebits.check.backend import Updated
from samebits.check.gpu import Gpu
from samebits.cli import check as command
from samebits.cli import main


def test_the_cpu_passes_without_pytorch():
    script = "import sys; sys.modules['torch'] = None; from samebits.cli import main; sys.exit(main(['check']))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"All {len(check.trials(check.Cpu()))} checks passed." in result.stdout


@pytest.mark.gpu
def test_the_gpu_passes(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the portable back end leaves a report
    assert main(["check", "--device", "gpu"]) == 0, capsys.readouterr().out
    out = capsys.readouterr().out
    assert "replayable" in out
    assert "has the H100's bits" in out


class Other(check.Cpu):
    """Stands in for a GPU whose last bit is off."""

    name = "GPU 0"

    def run(self, *args, **options):
        result = super().run(*args, **options)
        nudged(result[0] if isinstance(result, tuple) else result)
        return result


@pytest.mark.parametrize("operator", check.recorded.CASES)
def test_a_gpu_with_other_bits_misses_the_checksums(operator):
    first = list(check.recorded.CASES[operator])[:1]
    assert check.recorded.matches_record(check.Cpu(), operator, first).passed
    finding = check.recorded.matches_record(Other(), operator, first)
    assert not finding.passed
    assert f"checksums differ, such as {operator}-" in finding.detail


def nudged(out, when=True):
    data = out.data if isinstance(out, sb.Quantized) else out
    data.view(f"u{data.itemsize}")[..., 0] ^= bool(when)
    return out


def plant(monkeypatch, operator, fault):
    real = getattr(sb, operator)
    monkeypatch.setattr(sb, operator, lambda *operands, **options: fault(real(*operands, **options), **options))


def first_trial(operator, promise):
    return next(t for t in check.trials(check.Cpu()) if (t.operator, t.promise) == (operator, promise))


CALLS = itertools.count()


@pytest.mark.parametrize(
    ("operator", "promise", "fault"),
    [
        ("gemm", "accurate", lambda out, **_: out * 1.0003),
        ("gemm", "accurate", lambda out, **_: np.where(out == out.max(), np.nan, out)),
        ("gemm", "repeatable", lambda out, **_: nudged(out, next(CALLS) % 2)),
        ("gemm", "batch-invariant", lambda out, **_: nudged(out, len(out) > 128)),
        ("gemm", "split-invariant", lambda out, **_: nudged(out, out.shape[1] < 64)),
        ("gemm", "accurate when scaled", lambda out, **_: out * 1.0006),
        ("gemm", "batch-invariant when scaled", lambda out, **_: nudged(out, len(out) > 128)),
        ("grouped_gemm", "repeatable", lambda out, **_: nudged(out, next(CALLS) % 2)),
        ("grouped_gemm", "split-invariant", lambda out, **_: nudged(out)),
        ("moe", "accurate", lambda out, **_: out.astype(np.float32) * 1.005),
        ("moe", "repeatable", lambda out, **_: nudged(out, next(CALLS) % 2)),
        ("moe", "batch-invariant", lambda out, **_: nudged(out, len(out) > 64)),
        ("attention", "accurate", lambda out, **_: out.astype(np.float32) * 1.005),
        ("attention", "repeatable", lambda out, **_: nudged(out, next(CALLS) % 2)),
        ("attention", "batch-invariant", lambda out, **_: nudged(out, len(out) > 1)),
        ("attention", "split-invariant", lambda out, **_: nudged(out, out.shape[1] == 1)),
        ("attention", "split-invariant", lambda out, kv_positions=(0,), **_: nudged(out, kv_positions[0])),
        ("attention", "layout-invariant", lambda out, **options: nudged(out, "kv_offsets" in options)),
        ("attention", "layout-invariant when paged", lambda out, **options: nudged(out, "page_table" in options)),
        ("attention", "accurate when scaled", lambda out, **_: out.astype(np.float32) * 1.005),
        ("attention", "accurate under BF16 q", lambda out, **_: out.astype(np.float32) * 1.005),
        ("attention_backward", "accurate", lambda out, **_: (out[0].astype(np.float32) * 1.005, *out[1:])),
        ("attention_backward", "batch-invariant", lambda out, **_: (nudged(out[0], out[0].ndim == 3), *out[1:])),
        ("rms_norm", "accurate", lambda out, **_: out * 1.000003),
        ("softmax", "repeatable", lambda out, **_: nudged(out, next(CALLS) % 2)),
        ("log_softmax", "batch-invariant", lambda out, **_: nudged(out, len(out) > 1)),
        ("top_k", "accurate", lambda out, **_: (out[0], nudged(out[1]))),
        ("sample", "accurate", lambda out, **_: (out[0] & ~1, out[1])),
        ("sample", "scored again", lambda out, **_: (out[0], nudged(out[1]))),
    ],
)
def test_a_planted_fault_is_caught(operator, promise, fault, monkeypatch):
    plant(monkeypatch, operator, fault)
    assert not first_trial(operator, promise).run().passed


def test_a_gpu_must_have_the_bits_of_the_cpu():
    assert check.gemm.replayable(check.Cpu(), "BF16").passed
    assert not check.gemm.replayable(Other(), "BF16").passed
    for trial in check.gemm.fused, check.gemm.groups_replayable:
        assert trial(check.Cpu(), "MXFP4").passed
        assert not trial(Other(), "MXFP4").passed


def step(x, *, state, tuning=None):
    state += x
    return sb.quantize(x, "nvfp4"), state


def assert_stepped(result, x):
    quantized, state = result
    np.testing.assert_array_equal(quantized.dequantize(), sb.quantize(x, "nvfp4").dequantize())
    np.testing.assert_array_equal(state, x + 1)


def test_each_call_updates_a_copy_and_may_return_several_results(device):
    x, state = np.arange(64, dtype=np.float32).reshape(2, 32), Updated(np.ones((2, 32), np.float32))
    backend = check.Cpu() if device == "cpu" else Gpu(0)
    for result in backend.run(step, x, state=state), *backend.rerun(step, x, state=state):
        assert_stepped(result, x)


def test_arrays_survive_the_trip_through_pytorch(monkeypatch):
    x, state = np.arange(64, dtype=np.float32).reshape(2, 32), Updated(np.ones((2, 32), np.float32))
    backend = Gpu(0)
    monkeypatch.setattr(backend, "_device", torch.device("cpu"))
    for _ in range(2):
        assert_stepped(backend.run(step, x, state=state), x)


def test_a_miss_fails_the_command(monkeypatch, capsys):
    trials = [first_trial("gemm", promise) for promise in ("accurate", "batch-invariant")]
    monkeypatch.setattr(check, "trials", lambda backend: trials)
    plant(monkeypatch, "gemm", lambda out, **_: nudged(out, len(out) > 128))
    assert main(["check", "--device", "cpu"]) == 1
    out = capsys.readouterr().out
    assert "MISSED" in out
    assert "1 of 2 checks missed." in out


@pytest.mark.parametrize(("arch", "reason"), [("sm_90a", "needs PyTorch with CUDA"), ("", "it is too old")])
def test_a_gpu_that_cannot_be_checked_is_named(arch, reason, monkeypatch, capsys):
    gpu = runtime.GpuInfo(0, "Some GPU", 9, 0, 132, 1 << 36, bool(arch), arch, arch, "" if arch else reason)
    info = replace(runtime.info(), driver=runtime.DriverInfo("13.0", (gpu,), ""))
    monkeypatch.setattr(runtime, "info", lambda: info)
    monkeypatch.setattr(command, "_torch_has_cuda", lambda: False)
    monkeypatch.setattr(check, "trials", lambda backend: [])

    assert main(["check"]) == 0
    assert "GPU 0 (Some GPU) was not checked" in capsys.readouterr().out
    assert main(["check", "--device", "gpu"]) == 1
    assert reason in capsys.readouterr().err
