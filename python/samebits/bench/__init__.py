"""The benchmark behind `samebits bench`. Its pieces serve tuning too:

    from samebits.bench.contest import Contest
    from samebits.bench.workloads import Gemm

    contest = Contest(Gemm(4096, 4096, 4096))
    contest.race({f"128x{n}": contest.ours(tuning=sb.Tuning(block_m=128, block_n=n)) for n in (128, 256)})

Only `accuracy`, `contest`, `host` and `timing` need PyTorch to be imported. The others take it from `lazy`.
"""
