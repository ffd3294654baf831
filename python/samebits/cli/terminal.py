"""Results go to standard output, and progress to standard error."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rich import progress
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

Item = TypeVar("Item")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


class _Console(Console):
    """No text reaches the terminal with a control character in it, wherever it came from."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)  # before the layout, which must count the new width

    def render(self, *args: Any, **options: Any) -> Iterable[Segment]:
        for segment in super().render(*args, **options):
            yield segment if segment.control else Segment(printable(segment.text), segment.style)


def console(*, stderr: bool = False) -> Console:
    """Prints strings as they are: a prompt or a path is never markup."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 140  # a log has no edge to squeeze tables to
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """A progress bar that redraws between items. A thread of its own would disturb the benchmark."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        errors.print(f"{description}...")
        yield from items
        return
    columns = progress.TextColumn(description, markup=False), progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(*columns, console=errors, auto_refresh=False, transient=True) as bar:
        yield from bar.track(items, total)
