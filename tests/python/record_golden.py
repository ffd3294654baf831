"""Records the checksums of golden_cases.py on an H100: python tests/python/record_golden.py"""

import argparse
import json
import sys

import numpy as np
from rich.progress import track

import samebits as sb
from golden_cases import CASES, CHECKSUMS, checksum, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raw", metavar="FILE.npz", help="also save the outputs' bytes, to study a mismatch")
    arguments = parser.parse_args()

    gpus = sb.runtime.info().driver.gpus
    if not gpus or (gpus[0].major, gpus[0].minor) != (9, 0):
        sys.exit(f"recording needs an H100, and this machine has {gpus[0].name if gpus else 'no GPU'}")

    results = {name: run(name, "cuda") for name in track(CASES, "Recording")}
    record = {
        "gpu": gpus[0].name,
        "numerics_version": sb.numerics_version,
        "checksums": {name: checksum(raw) for name, raw in results.items()},
    }
    CHECKSUMS.parent.mkdir(exist_ok=True)
    CHECKSUMS.write_text(json.dumps(record, indent=1) + "\n")
    if arguments.raw:
        np.savez_compressed(arguments.raw, **results)
    print(f"Recorded {len(results)} cases from {gpus[0].name} in {CHECKSUMS}")


if __name__ == "__main__":
    main()
