"""What the benchmark runs, and the targets that it holds the results to: one module for each family of operators."""

from samebits.bench.operands import Input
from samebits.bench.workloads import attention, gdn, gemm, models, moe, rows, scan
from samebits.bench.workloads.attention import ERROR_KEYS, ERROR_LIMITS, Attention, Requests, decode, prefill
from samebits.bench.workloads.base import (
    OURS,
    PLAIN,
    RECORDED_ON,
    SCRATCH_ALLOWANCE,
    SCRATCH_PER_INPUT_BYTE,
    WORST_ROW_SHARE,
    Group,
    Target,
    Workload,
)
from samebits.bench.workloads.gemm import Gemm

__all__ = [
    "CPU_ROWS",
    "ERROR_KEYS",
    "ERROR_LIMITS",
    "GROUPS",
    "OURS",
    "PLAIN",
    "RECORDED_ON",
    "SCRATCH_ALLOWANCE",
    "SCRATCH_PER_INPUT_BYTE",
    "WORST_ROW_SHARE",
    "Attention",
    "Gemm",
    "Group",
    "Input",
    "Requests",
    "Target",
    "Workload",
    "decode",
    "prefill",
]

GROUPS: dict[str, Group] = {
    **gemm.GROUPS,
    **moe.GROUPS,
    **attention.GROUPS,
    **rows.GROUPS,
    **gdn.GROUPS,
    **scan.GROUPS,
    **models.GROUPS,
}
CPU_ROWS = tuple((name, row) for name, group in GROUPS.items() for row in group.cpu_rows)
