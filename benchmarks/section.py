"""The result of a benchmark section, and shared Markdown formatting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple


class Target(NamedTuple):
    measure: str
    values: Sequence[float]
    limit: float

    @property
    def is_met(self) -> bool:
        return median(self.values) <= self.limit


@dataclass(frozen=True)
class Section:
    markdown: str
    raw: object  # anything that msgspec can encode as JSON
    has_failed: bool = False
    targets: Sequence[Target] = ()


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table. Short rows are padded with empty cells."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join([*cells, *[''] * (len(header) - len(cells))])} |" for cells in lines)


def format_spread(values: Sequence[float], format_spec: str, unit: str = "") -> str:
    """Return the median and range: "1.5 s (1.4 to 1.9)" for `format_spec=".1f"` and `unit=" s"`."""
    median_text = f"{median(values):{format_spec}}{unit}"
    return (
        median_text
        if len(values) == 1
        else f"{median_text} ({min(values):{format_spec}} to {max(values):{format_spec}})"
    )
