"""Records the checksums of the cases in golden/ on an H100: python tests/python/record_golden.py [OPERATOR ...]"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from rich.progress import track

import samebits as sb
from golden import CASES, record_path, run
from samebits.check.recorded import checksum


def record(operator, device, gpu_name, folder):
    """Writes the operator's file, and returns each case's bytes."""
    results = {name: run(operator, name, device) for name in track(CASES[operator], f"Recording {operator}")}
    checksums = {name: checksum(raw) for name, raw in results.items()}
    content = {"gpu": gpu_name, "numerics_version": sb.numerics_version, "checksums": checksums}
    path = folder / f"{operator}.json" if folder else record_path(operator)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")
    print(f"Recorded {len(results)} cases from {gpu_name} in {path}")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: in place of the present records")
    parser.add_argument("--raw", metavar="FILE.npz", help="also save the outputs' bytes, to study a mismatch")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.operators if name not in CASES]:
        parser.error(f"{unknown[0]!r} has no cases; the operators are {', '.join(CASES)}")

    gpus = sb.runtime.info().driver.gpus
    if not gpus or (gpus[0].major, gpus[0].minor) != (9, 0):
        sys.exit(f"recording needs an H100, and this machine has {gpus[0].name if gpus else 'no GPU'}")

    results = {}
    for operator in arguments.operators or CASES:
        results |= record(operator, "cuda", gpus[0].name, arguments.out)
    if arguments.raw:
        np.savez_compressed(arguments.raw, **results)


if __name__ == "__main__":
    main()
