"""Reads kernels' machine code, and holds it to the rules for every kernel and to each operator's own.

To check only the representative kernels whose names match: python tests/python/machine_code.py REGEX
"""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from samebits import runtime
from samebits.cli.precompile import ARCH, compile_all

WGMMA = re.compile(r"\b[HQ]GMMA\b")
ASYNC_LOAD = re.compile(r"\b(UTMALDG|UBLKCP|LDGSTS)\b")
SPILL = re.compile(r"\b(LDL|STL)\b")


def disassemble(cubin):
    (tool,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    return subprocess.run([tool, "--print-code", cubin], capture_output=True, text=True, check=True).stdout


def control_flow(listing):
    """The instructions, and for each the indices of those that can run next."""
    code, labels = [], {}
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\S+):", line.strip()):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            code.append(" ".join(instruction[1].split()))
    successors = []
    for index, text in enumerate(code):
        jumps = re.match(r"(@\S+\s+)?(BRA|BRX|JMP|JMX)", text)
        targets = [labels[label] for label in re.findall(r"\.L_x_\d+", text)] if jumps else []
        never_falls_through = re.match(r"(BRA|JMP)\s+`|BRX|JMX|EXIT|RET", text) or index + 1 == len(code)
        successors.append(targets if never_falls_through else [*targets, index + 1])
    return code, successors


def main_loops(code, successors):
    """The innermost loops that hold a `wgmma`, as sets of indices.

    Addresses can't tell: ptxas moves a loop's cold blocks, such as a barrier's retries, to the kernel's end, and their
    jumps back look like loops over all that lies between. So a loop is a set of instructions that all reach each other,
    and the loops inside it are those that remain once its entries are cut.
    """
    predecessors = [[] for _ in code]
    for index, targets in enumerate(successors):
        for target in targets:
            predecessors[target].append(index)

    def reached(start, edges, region):
        seen, stack = set(), [start]
        while stack:
            new = region.intersection(edges[stack.pop()]) - seen
            seen |= new
            stack += new
        return seen

    def innermost(region):
        loops, left = [], {index for index in region if WGMMA.search(code[index])}
        while left:
            start = left.pop()
            if loop := reached(start, successors, region) & reached(start, predecessors, region):
                left -= loop
                entries = {index for index in loop if index == 0 or not loop.issuperset(predecessors[index])}
                loops += innermost(loop - entries) or [loop]
        return loops

    return innermost(set(range(len(code))))


def faults(listing, log):
    """A kernel with `wgmma` may spill outside its main loops. Another may not spill at all."""
    code, successors = control_flow(listing)
    hot = set().union(*main_loops(code, successors)) or range(len(code))
    spills = [f"spill: {code[index]}" for index in sorted(hot) if SPILL.search(code[index])]
    return spills[:3] + [f"serialized: {line}" for line in log.splitlines() if re.search(r"\bC75\d\d\b", line)]


def has(instruction):
    return lambda listing: re.search(instruction, listing)


def lacks(instruction):
    return lambda listing: not re.search(instruction, listing)


MATRIX_KERNEL = {
    "a wgmma in a loop": lambda listing: main_loops(*control_flow(listing)),
    "TMA or an asynchronous copy": has(ASYNC_LOAD),
}

# For the kernels whose names start with a pattern: what each must have, and a test of its listing for that.
EXPECTED = {
    "": {"no bounded waits": lacks("GLOBALTIMER")},
    r"gemm_(bf16|f16|e4m3|e5m2)_": MATRIX_KERNEL,
    r"attention_(bf16|f16|e4m3|e5m2)_": MATRIX_KERNEL,  # and not its helpers, such as a merge
    r"moe_(sort|sum)_": {"16-byte loads": has(r"LDG\.E\.128"), "16-byte stores": has(r"STG\.E\.128")},
    r"(rms_norm|activation|softmax|top_k|sample)_.*x[48]$": {"wide loads": has(r"\bLDG\.E\.(64|128)\b")},
    r"(activation|softmax|sample)_": {"no approximate exp or log": lacks(r"MUFU\.(EX2|LG2|TANH)")},
    r"gdn_sweep_": MATRIX_KERNEL,
    r"gdn_solve_": {"a product on the tensor core": has("HMMA")},
    r"scan_(?!prepare).*_(packed|cluster|chained|segments)": {
        "a bulk load": has(r"UBLKCP\.S\.G"),
        "a bulk store": has(r"UBLKCP\.G\.S"),
    },
}


def findings(name, listing, log):
    """All that is wrong with one kernel of a release build."""
    rules = [rule for pattern, own in EXPECTED.items() if re.match(pattern, name) for rule in own.items()]
    missed = [f"expected {what}" for what, holds in rules if not holds(listing)]
    if "registers" not in log:
        missed.append("its log lacks ptxas's report")
    return [f"{name}: {finding}" for finding in (*missed, *faults(listing, log))]


def main(pattern):
    kernels = [kernel for kernel in runtime.representative_kernels(ARCH) if re.search(pattern, kernel.name)]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        for kernel, compiled in compile_all(kernels).items():
            cubin.write_bytes(compiled.cubin)
            found += findings(kernel.name, disassemble(cubin), compiled.log)
    print(*found, f"{len(found)} findings in {len(kernels)} kernels", sep="\n")
    return 1 if found or not kernels else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
