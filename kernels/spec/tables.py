"""Plain-text tables and figures for the reports."""

from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines)


def format_seconds(seconds: float) -> str:
    """Gives two or three digits, in the unit that a reader would use."""
    size, unit = (1000 * seconds, "ms") if seconds < 1 else (seconds, "s") if seconds < 600 else (seconds / 60, "min")
    return f"{size:.{2 if size < 1 else 1 if size < 10 else 0}f} {unit}"
