"""Holds a back end to checksums that an H100 gave, for the operators that use its approximate instructions."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import samebits as sb
from samebits.check.backend import Backend, Updated, with_state
from samebits.check.seeded import Draw
from samebits.check.trial import Array, Finding, Trial, encode

RECORDS = Path(__file__).with_name("h100")

Case = Callable[[str, Backend], tuple[Array, ...]]
"""Takes its own name, which seeds its inputs."""


def trials(backend: Backend) -> Iterator[Trial]:
    for operator, cases in CASES.items():
        for element in dict.fromkeys(map(products_of, cases)):
            names = [name for name in cases if products_of(name) == element]
            yield Trial(operator, "has the H100's bits", element, partial(matches_record, backend, operator, names))


def products_of(name: str) -> str:
    """What an H100's tensor core multiplies in a case. In attention the type of `q` decides."""
    return "FP8" if name.startswith(("attention-E4M3", "attention-E5M2")) else "16-bit"


def matches_record(backend: Backend, operator: str, names: Sequence[str]) -> Finding:
    recorded = json.loads((RECORDS / f"{operator}.json").read_text())["checksums"]
    differing = [name for name in names if checksum(run(backend, operator, name)) != recorded[name]]
    examples = f", such as {differing[0]}" if differing else ""
    return Finding(not differing, f"{len(differing)} of {len(names)} checksums differ{examples}")


def run(backend: Backend, operator: str, name: str) -> Array:
    """The bytes of the case's outputs."""
    return np.concatenate([output.reshape(-1).view(np.uint8) for output in CASES[operator][name](name, backend)])


def checksum(raw: Array) -> str:
    return hashlib.sha256(raw.tobytes()).hexdigest()[:16]


def _attention(
    name: str,
    backend: Backend,
    *,
    elements: tuple[str, str],
    dims: tuple[int, int] = (128, 128),
    queries: int = 200,
    keys: int = 1300,  # two segments, the second with a partial tile
    paged: bool = False,
    with_sinks: bool = False,
    special: bool = False,
    **options: Any,
) -> tuple[Array, ...]:
    """Two sequences of 4 query heads over 2 KV heads. `elements` are those of `q`, and of `k` and `v`."""
    shapes = (2, queries, 4, dims[0]), (2, keys, 2, dims[0]), (2, keys, 2, dims[1])
    q, k, v = (Draw(name + part, shape).normal() for part, shape in zip("qkv", shapes, strict=True))
    k[:, ::97] *= 4  # some logits stand out, so that rows' reference points move
    if special:
        q[0, 0], q[0, 1, 0, 0], v[0, ::3], v[0, 1::3], v[1, 5, 0, 0] = 0, np.nan, -0.0, 2.0**-130, np.inf
    if with_sinks:
        options["sinks"] = Draw(name, (4,)).normal() * 4
    if paged:
        k, v = (x.reshape(-1, 20, *x.shape[2:])[::-1] for x in (k, v))
        options |= {"page_table": np.arange(len(k))[::-1].reshape(2, -1), "kv_lens": np.array([keys, keys - 555])}

    def operand(x: Array, element: str, axis: int) -> Any:
        return sb.quantize(x, "mxfp8", axis=axis) if element == "MXFP8" else encode(x, element)

    operands = operand(q, elements[0], 3), operand(k, elements[1], 3), operand(v, elements[1], 1)
    options = {"causal": True, "out_dtype": "float32", "return_lse": True, "return_amax": True} | options
    return tuple(backend.run(sb.attention, *operands, **options))


def _attention_cases() -> Iterator[tuple[str, Case]]:
    features: dict[str, dict[str, Any]] = {
        "causal": {},
        "d64": {"dims": (64, 64), "causal": False},
        "d256": {"dims": (256, 256)},
        "window-sinks": {"dims": (80, 80), "window": (127, 0), "with_sinks": True},
        "softcap": {"dims": (192, 128), "softcap": 5.0},
        "paged": {"paged": True, "queries": 70},
        "decode": {"paged": True, "queries": 1, "keys": 5000},
    }
    for elements in ("BF16", "BF16"), ("E4M3", "E4M3"), ("BF16", "E4M3"):
        for feature, options in features.items():
            yield f"attention-{'-'.join(elements)}-{feature}", partial(_attention, elements=elements, **options)
    for elements in ("FP16", "FP16"), ("E5M2", "E5M2"), ("MXFP8", "MXFP8"):
        yield f"attention-{'-'.join(elements)}-causal", partial(_attention, elements=elements)
    plain = partial(_attention, elements=("BF16", "BF16"))
    yield "attention-special-values", partial(plain, special=True)
    yield "attention-to-bf16", partial(plain, out_dtype="bfloat16")
    yield "attention-to-e4m3", partial(plain, out_dtype="float8_e4m3fn", out_scale=100.0)


def _gdn_prefill(name: str, backend: Backend, *, element: str, dim: int, state_type: str) -> tuple[Array, ...]:
    def draw(part: str, *shape: int) -> Array:
        return Draw(name + part, shape).normal()

    tokens = 300
    q, k, v = (encode(draw(part, tokens, heads, dim), element) for part, heads in (("q", 2), ("k", 2), ("v", 4)))
    gates, state = (draw("g", tokens, 4), draw("beta", tokens, 4)), draw("state", 2, 4, dim, dim).astype(state_type)
    options = {"a_log": draw("a_log", 4) - 3, "dt_bias": draw("dt_bias", 4), "offsets": np.array([0, 229, tokens])}
    return tuple(backend.run(with_state(sb.gdn_prefill), q, k, v, *gates, Updated(state), **options))


def _gdn_prefill_cases() -> Iterator[tuple[str, Case]]:
    for element, dim, state_type in ("BF16", 128, "float32"), ("FP16", 64, "float32"), ("BF16", 256, "bfloat16"):
        yield f"gdn_prefill-{element}-k{dim}", partial(_gdn_prefill, element=element, dim=dim, state_type=state_type)


CASES: dict[str, dict[str, Case]] = {"attention": dict(_attention_cases()), "gdn_prefill": dict(_gdn_prefill_cases())}
