"""Renders a memory timeline as one line of text."""

from collections.abc import Sequence

from fitprobe.analysis.results import Point

MAX_COLUMNS = 24
UNICODE_BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.-=+*#@"


def render_sparkline(timeline: Sequence[Point], bars: str = UNICODE_BARS) -> str:
    sizes = [point.bytes for point in timeline]
    column_count = min(len(sizes), MAX_COLUMNS)
    heights = [
        max(sizes[len(sizes) * column // column_count : len(sizes) * (column + 1) // column_count])
        for column in range(column_count)
    ]
    if not heights:
        return ""
    # The range is at least 2% of the maximum; otherwise the noise of a flat timeline would fill the full height.
    min_height, height_range = min(heights), max(max(heights) - min(heights), max(heights) // 50, 1)
    return "".join(bars[round((height - min_height) / height_range * (len(bars) - 1))] for height in heights)
