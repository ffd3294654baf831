"""A rollout, and the JSON object that stores it."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

FORMAT_VERSION = 1
DTYPES = "bfloat16", "float16"

_HEADER = "samebits"  # the key of a record's header
_NAME = re.compile(r"[\w.:+-]{1,80}", re.ASCII)
_CAPABILITY = re.compile(r"\d{1,3}\.\d", re.ASCII)
_LARGEST = 3.4028235e38  # in FP32
_SHOWN = 60  # characters of a value, in a message


@dataclasses.dataclass(frozen=True)
class Header:
    """What computed a rollout. Each record has its own, so a file may be cut, filtered or joined to another.

    Attributes:
        version: That of samebits.
        architecture: "cpu", or whose kernels the GPU ran, such as "sm_90a" or the portable "sm_80".
        family: The model's `model_type`.
        quantize: That option of `hf.patch`.
        weights: Their fingerprint, if they were all in one process.
        capability: The GPU's compute capability, such as "9.0", which tells its tensor core. A header without one is
            the CPU's, or that of a GPU which ran its own architecture's kernels.
    """

    version: str
    numerics_version: int
    architecture: str
    family: str
    dtype: str
    quantize: str | None
    weights: str | None
    capability: str | None = None


@dataclasses.dataclass(frozen=True)
class Rollout:
    """A prompt, the tokens that followed it, and the log-probability of each of those.

    Attributes:
        temperature: That of the log-probabilities, which need not be that of the draws. `None` if it is not recorded.
        place: Where it was read, such as "line 3".
    """

    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    temperature: float | None = None
    header: Header | None = None
    place: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        for name in "prompt_ids", "token_ids":
            _check_list(name, getattr(self, name), _is_token, "a token must be an integer of at least 0")
        _check_list("logprobs", self.logprobs, _is_finite, "a log-probability must be a finite number")
        if not self.prompt_ids:
            raise ValueError("prompt_ids is empty; a prompt needs at least one token")
        if len(self.logprobs) != len(self.token_ids):
            raise ValueError(f"there are {len(self.logprobs)} logprobs for {len(self.token_ids)} token_ids")
        if self.temperature is not None:
            check_temperature("temperature", self.temperature)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)


def check_temperature(name: str, value: Any) -> None:
    if not (_is_finite(value) and value >= 0):
        raise ValueError(f"{name} is {shown(value)}; it must be a finite number of at least 0")


def shown(value: Any) -> str:
    """Short, on one line, and without control characters."""
    text = json.dumps(value, default=repr)
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."


def _is_token(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= _LARGEST


def _check_list(name: str, values: Any, is_valid: Callable[[Any], bool], rule: str) -> None:
    if not isinstance(values, list | tuple):
        raise ValueError(f"{name} is {shown(values)}; it must be a list")
    for index, value in enumerate(values):
        if not is_valid(value):
            raise ValueError(f"{name}[{index}] is {shown(value)}; {rule}")


def to_json(rollout: Rollout) -> str:
    """Python prints a number with the digits that give its bits back."""
    record: dict[str, Any] = {name: getattr(rollout, name) for name in ("prompt_ids", "token_ids", "logprobs")}
    if rollout.temperature is not None:
        record["temperature"] = rollout.temperature
    if rollout.header:
        record[_HEADER] = {"format_version": FORMAT_VERSION, **dataclasses.asdict(rollout.header)}
        if rollout.header.capability is None:
            del record[_HEADER]["capability"]
    return json.dumps(record, separators=(",", ":"))


def from_record(record: Mapping[str, Any], place: str) -> Rollout:
    """Other keys are the user's own, and are ignored."""
    header = None if record.get(_HEADER) is None else _header(record[_HEADER])
    if missing := [name for name in ("prompt_ids", "token_ids", "logprobs") if name not in record]:
        raise ValueError(f"the record has no {' and no '.join(missing)}; its keys are {shown(list(record))}")
    return Rollout(
        record["prompt_ids"], record["token_ids"], record["logprobs"], record.get("temperature"), header, place
    )


def _header(fields: Any) -> Header:
    if not isinstance(fields, dict):
        raise ValueError(f"the header, {_HEADER!r}, is {shown(fields)}; it must be an object")
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        advice = "; upgrade it" if type(version) is int and version > FORMAT_VERSION else ""
        raise ValueError(f"format_version is {shown(version)}, and this samebits reads {FORMAT_VERSION}{advice}")
    known: dict[str, Any] = {field.name: fields.get(field.name) for field in dataclasses.fields(Header)}
    for name, value in known.items():
        if name == "numerics_version":
            is_valid, rule = type(value) is int, "an integer"
        elif name == "dtype":
            is_valid, rule = value in DTYPES, " or ".join(DTYPES)
        elif name == "capability":
            is_valid = value is None or bool(isinstance(value, str) and _CAPABILITY.fullmatch(value))
            rule = 'a string such as "9.0"'
        else:
            is_absent = value is None and name in ("quantize", "weights")
            is_valid, rule = is_absent or bool(isinstance(value, str) and _NAME.fullmatch(value)), "a short name"
        if not is_valid:
            raise ValueError(f"the header's {name} is {shown(value)}; it must be {rule}")
    return Header(**known)
