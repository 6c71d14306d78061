"""Where commands write. On the terminal, users' text is never read as markup."""

from collections.abc import Iterable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

plain_console = partial(Console, markup=False, emoji=False, highlight=False)
console = plain_console()


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Build a table for the terminal, whose long cells are folded."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid
