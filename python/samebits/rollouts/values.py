"""Splits a stream into JSON values: one to a line, pretty-printed over many, or back to back as `curl` leaves them."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from samebits.rollouts.record import shown

MOST_BYTES = 64 * 2**20  # of a line, and of a value that spans several

_BETWEEN = re.compile("[ \t\r\n\ufeff]*")  # `cat` leaves each file's byte-order mark in place
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_DECODER = json.JSONDecoder()


def values(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Each value, after the number of the line on which it starts."""
    lines: list[str] = []
    number = size = depth = 0
    while data := file.readline(MOST_BYTES + 1 - size):
        number, size = number + 1, size + len(data)
        if size > MOST_BYTES:
            what = "the value that starts here is never closed, or is" if lines else "the line is"
            raise ValueError(f"line {number - len(lines)}: {what} longer than {MOST_BYTES // 2**20} MiB")
        lines.append(_decoded(data, number))
        outside = _STRING.sub("", lines[-1])  # a string can't span lines
        depth += outside.count("{") + outside.count("[") - outside.count("}") - outside.count("]")
        if depth <= 0:
            yield from _parsed("".join(lines), number + 1 - len(lines))
            lines, size, depth = [], 0, 0
    yield from _parsed("".join(lines), number + 1 - len(lines))


def _decoded(data: bytes, number: int) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        byte = f"byte {error.start + 1} is {data[error.start]:#04x}"
        raise ValueError(f"line {number}: it is not UTF-8 ({byte}); save the file as uncompressed UTF-8") from None


def _parsed(text: str, first: int) -> Iterator[tuple[int, Any]]:
    """The values in `text`, which starts with the line `first`."""
    line, start, end = first, 0, 0
    while (following := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line}: {_fault(error, start, first)}") from None
        except (RecursionError, ValueError):
            raise ValueError(f"line {line}: its JSON is nested too deeply, or has an enormous integer") from None
        yield line, value


def _fault(error: json.JSONDecodeError, start: int, first: int) -> str:
    text, where = error.doc, f"line {first + error.lineno - 1}, column {error.colno}"
    if text.startswith("data:", start):
        return 'it is an event of a streamed response; request it without "stream"'
    if "\0" in text[error.pos : error.pos + 2]:
        return f"there is a NUL byte near {where}, as in UTF-16 or a damaged file; the file must be UTF-8"
    if not text[error.pos :].strip() or error.msg.startswith("Unterminated"):
        return "the file ends inside the value that starts here, so it was cut short"
    found = shown(text[error.pos : error.pos + 20].splitlines()[0] or "\n")
    return f"it is not valid JSON: {error.msg.removesuffix(' at')} at {where}, which has {found}"
