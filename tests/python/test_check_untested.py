"""`samebits check` on a GPU whose kernels have never been run. The CPU, and planted trials, stand in for one."""

import json
import os
import time
from dataclasses import replace
from functools import partial

import pytest

import samebits as sb
from samebits import check, runtime
from samebits.check import Finding, Trial, isolated, untested
from samebits.cli import check as command
from samebits.cli import main


def planted(*names):
    errors = []  # as on a GPU, an error lasts for the life of the process

    def fault():
        errors.append("illegal instruction")
        raise RuntimeError(errors[0])

    runs = {
        "passes": lambda: Finding(not errors, "fine"),
        "misses": lambda: Finding(False, "far off"),
        "differs": lambda: Finding(False, "one bit"),
        "refuses": lambda: runtime.plan(sb.attention, *3 * [sb.ArraySpec((1, 8, 2, 256), "bfloat16")], arch="sm_100a"),
        "faults": fault,
        "dies": lambda: os._exit(3),
        "hangs": lambda: time.sleep(600),
    }
    return [Trial("gemm", name, "BF16", runs[name], required=name != "differs") for name in names]


def passes_and_misses(index):
    return planted("passes", "differs", "misses")


def test_a_trial_that_faults_dies_or_hangs_costs_no_other():
    names = "faults", "passes", "dies", "refuses", "misses", "hangs"
    outcomes = list(isolated.run(partial(planted, *names), timeout=3))
    assert [outcome.verdict for outcome in outcomes] == ["failed", "ok", "failed", "refused", "missed", "timed out"]
    assert tuple(outcome.promise for outcome in outcomes) == names
    assert "illegal instruction" in outcomes[0].detail
    assert "head dimension over 128" in outcomes[3].detail


B200 = runtime.GpuInfo(0, "Some B200", 10, 0, 148, 1 << 37, True, "sm_100a", "sm_100a")
A100 = runtime.GpuInfo(0, "Some A100", 8, 0, 108, 1 << 36, True, "sm_80", "sm_80")
PORTABLE_H100 = runtime.GpuInfo(0, "Some H100", 9, 0, 132, 1 << 36, True, "sm_80", "compute_80")


@pytest.fixture
def a100(monkeypatch):
    info = replace(runtime.info(), driver=runtime.DriverInfo("13.0", (A100,), ""))
    monkeypatch.setattr(runtime, "info", lambda: info)
    monkeypatch.setattr(command, "_torch_has_cuda", lambda: True)


class NotTheCpu:
    name, run = "GPU", check.Cpu().run


def test_the_command_writes_a_report(a100, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(untested, "on_gpu", passes_and_misses)
    path = tmp_path / "report.json"
    assert main(["check", "--device", "gpu", "--report", str(path)]) == 1
    out = capsys.readouterr().out
    assert "1 of 2 checks missed." in out
    assert "never been run" in out
    assert "1 of the results differ from an H100's where equal bits are not promised" in out
    report = json.loads(path.read_text())
    assert report["driver"]["gpus"][0]["name"] == "Some A100"
    assert [(row["gpu"], row["verdict"], row["detail"]) for row in report["trials"]] == [
        (0, "ok", "fine"),
        (0, "differs", "one bit"),
        (0, "missed", "far off"),
    ]


def test_an_h100s_bits_are_required_only_where_they_are_promised():
    def optional(gpu):
        trials = untested.trials(NotTheCpu(), gpu)
        assert all(trial.required or trial.needs_h100 for trial in trials)
        assert [trial.operator for trial in trials if "self-test" in trial.promise] == runtime.self_test_operators()
        assert any("in pairs" in trial.promise for trial in trials) == (gpu == B200)
        return {(trial.operator, trial.element) for trial in trials if not trial.required}

    assert optional(A100) == optional(B200)
    assert {operator for operator, _ in optional(A100)} == set(untested.PRODUCTS)
    sixteen_bits = optional(A100) - optional(PORTABLE_H100)
    assert {("gemm", "BF16"), ("gemm", "NVFP4"), ("attention", "16-bit"), ("gdn_prefill", "16-bit")} < sixteen_bits
    assert {("gemm", "E4M3"), ("moe", "E4M3"), ("attention", "FP8")} < optional(PORTABLE_H100)


@pytest.mark.parametrize("timeout", ["0", "nan"])
def test_a_timeout_must_be_positive(timeout, capsys):
    assert main(["check", "--timeout", timeout]) == 1
    assert "--timeout" in capsys.readouterr().err


def test_the_gemms_trials_pass_when_it_is_right_and_only_then(monkeypatch):
    monkeypatch.setattr(untested, "SHAPE", (40, 48, 176))
    trials = untested.trials(NotTheCpu(), B200)
    own = [trial for trial in trials if trial.promise.startswith("accurate in pairs")]
    assert {trial.run().passed for trial in own} == {True}
    gemm = sb.gemm
    monkeypatch.setattr(sb, "gemm", lambda *operands, **options: gemm(*operands, **options) * 1.002)
    assert {trial.run().passed for trial in own} == {False}


def test_a_model_is_checked_on_it_and_not_on_the_cpu(a100, monkeypatch):
    devices = []
    monkeypatch.setattr(command, "_model_trials", lambda _, backend, __: devices.append(backend.device) or [])
    assert main(["check", "--model", "any"]) == 0
    assert devices == ["cuda:0"]
