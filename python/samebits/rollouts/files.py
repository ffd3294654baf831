"""Reads and writes files of rollouts."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samebits.rollouts.record import Rollout, from_record, shown, to_json
from samebits.rollouts.responses import from_response, is_response
from samebits.rollouts.values import values

PathLike = str | os.PathLike[str]


def read(path: PathLike) -> Iterator[Rollout]:
    """Those of a file of records or of vLLM's responses, as it is read. A `ValueError` names a bad line."""
    with open(path, "rb") as file:
        try:
            for line, value in values(file):
                if isinstance(value, list):
                    for index, item in enumerate(value):
                        yield from _rollouts(item, f"line {line}, item {index}")
                else:
                    yield from _rollouts(value, f"line {line}")
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}, {error}") from None


def _rollouts(value: Any, place: str) -> list[Rollout]:
    try:
        if not isinstance(value, dict):
            raise ValueError(f"it holds {shown(value)}; it must hold a record or a response, which is a JSON object")
        return list(from_response(value, place)) if is_response(value) else [from_record(value, place)]
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def write(path: PathLike, rollouts: Iterable[Rollout], *, append: bool = False) -> None:
    """Writes a line for each. If anything fails, the file keeps what it held. Several processes may append at once."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not target.is_file():
        raise ValueError(f"{os.fspath(path)!r} is not a regular file")
    lines = (f"{to_json(rollout)}\n".encode() for rollout in rollouts)
    try:
        _append(target, b"".join(lines)) if append else _replace(target, lines)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error  # and not the temporary file


def _replace(target: Path, lines: Iterable[bytes]) -> None:
    temporary = target.with_name(f".samebits-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                target.open("ab").close()  # a rename would ignore that it is read-only
                shutil.copymode(target, temporary)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _append(target: Path, data: bytes) -> None:
    with target.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        is_line_open = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        rest = memoryview(b"\n" + data if is_line_open else data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(size)
            raise
