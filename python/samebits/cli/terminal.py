"""Results go to standard output, and progress to standard error."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")


def console(*, stderr: bool = False) -> Console:
    """Prints strings as they are: a prompt or a path is never markup."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 140  # a log has no edge to squeeze tables to
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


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
