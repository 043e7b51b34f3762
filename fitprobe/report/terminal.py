"""The text renderer, for terminals and logs."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from fitprobe.report.blocks import Block, Panel, Paragraph, Plot, Severity, Table, Title, Tree
from fitprobe.report.formatting import format_node_size, format_node_type
from fitprobe.report.sparkline import ASCII_BARS, UNICODE_BARS, render_sparkline
from fitprobe.runtime.messages import escape_control_characters

MIN_WIDTH_COLUMNS = 40
MAX_WIDTH_COLUMNS = 110
MAX_HANGING_LABEL_CHARACTERS = 16
_STYLES: dict[Severity, str] = {"error": "red", "success": "green", "warning": "yellow", "normal": "", "muted": "dim"}


def create_console(stream: IO[str]) -> Console:
    # rich keeps bold and dim under NO_COLOR; users who set it expect no escape sequences.
    return Console(file=stream, color_system=None if os.environ.get("NO_COLOR") else "auto", force_jupyter=False)


def render_terminal(blocks: Iterable[Block], stream: IO[str] | None = None) -> str:
    """Return text in the colors, width and encoding that `stream` supports, or uncolored text if it is None."""
    console = create_console(stream) if stream else Console(file=io.StringIO(), color_system=None, force_jupyter=False)
    text = Text("\n").join(render_lines(blocks, console))
    with console.capture() as capture:
        console.print(text, soft_wrap=True)
    return capture.get()


def render_lines(blocks: Iterable[Block], console: Console) -> Iterator[Text]:
    """Yield lines wrapped to the console's width, without the trailing padding that rich adds."""
    options = console.options.update(width=min(max(console.width, MIN_WIDTH_COLUMNS), MAX_WIDTH_COLUMNS))
    renderer = _BlockRenderer(console.encoding, options.max_width)
    previous_block: Block | None = None
    for block_index, block in enumerate(blocks):
        continues_verdict = block_index == 1 and isinstance(previous_block, Paragraph)
        continues_lines = previous_block and _is_single_line(previous_block) and isinstance(block, Paragraph | Plot)
        if previous_block is not None and not (continues_verdict or continues_lines):
            yield Text()
        previous_block = block
        for renderable in renderer.render_block(block):
            for segments in console.render_lines(renderable, options, pad=False):
                line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                line.rstrip()
                yield line


def _is_single_line(block: Block) -> bool:
    return isinstance(block, Title | Paragraph | Plot)


class _BlockRenderer:
    def __init__(self, encoding: str, width: int) -> None:
        self._encoding, self._width = encoding, width

    def render_block(self, block: Block) -> Iterator[RenderableType]:
        match block:
            case Title(subject, details):
                yield from self._render_heading(("fitprobe", "bold"), (subject, ""), (", ".join(details), "dim"))
            case Paragraph(text, severity, label) if 0 < len(label) <= MAX_HANGING_LABEL_CHARACTERS:
                yield _create_grid(
                    [(self._create_text(label, f"bold {_STYLES[severity]}"), self._create_text(text))], "<<", indent=0
                )
            case Paragraph(text, severity, label):
                yield self._join_parts((label, f"bold {_STYLES[severity]}"), (text, "" if label else _STYLES[severity]))
            case Plot(report, caption):
                bars = render_sparkline(
                    report.timeline,
                    UNICODE_BARS if self._create_text(UNICODE_BARS).plain == UNICODE_BARS else ASCII_BARS,
                )
                yield from self._render_heading(("Memory", "bold"), (bars, "cyan"), (caption, ""))
            case Panel(title, size, fields):
                yield from self._render_heading((title, "bold"), (size, "yellow"))
                rows = [
                    (
                        self._create_text(field.label, "dim"),
                        self._create_text(field.text, "cyan" if field.is_code else ""),
                    )
                    for field in fields
                ]
                yield _create_grid(rows, "<<")
            case Table(title, cells, alignment, header):
                yield self._create_text(title, "bold")
                heading = [[self._create_text(name, "dim") for name in header]] if header else []
                yield _create_grid(heading + [[self._create_text(cell) for cell in row] for row in cells], alignment)
            case Tree(title, nodes):
                lines = tuple(
                    (format_node_size(node), f"{'  ' * node.depth}{node.edge}  {format_node_type(node)}")
                    for node in nodes
                )
                yield from self.render_block(Table(title, lines, "><"))

    def _render_heading(self, *parts: tuple[str, str]) -> Iterator[RenderableType]:
        """Yield the (text, style) `parts` on one line, or with the last part on a second line if they do not fit."""
        if (line := self._join_parts(*parts)).cell_len <= self._width:
            yield line
        else:
            yield self._join_parts(*parts[:-1])
            yield _create_grid([(self._create_text(*parts[-1]),)], "<")

    def _join_parts(self, *parts: tuple[str, str]) -> Text:
        return Text("  ").join(self._create_text(text, style) for text, style in parts if text)

    def _create_text(self, text: str, style: str = "") -> Text:
        """Return `text`, escaped for the console's encoding, as a `Text`, which rich never parses as markup."""
        encodable = escape_control_characters(text).encode(self._encoding, "backslashreplace").decode(self._encoding)
        return Text(encodable, style, overflow="fold")


def _create_grid(rows: Iterable[Sequence[Text]], alignment: str, indent: int = 3) -> RenderableType:
    grid = Grid.grid(padding=(0, 2))
    for column_alignment in alignment:
        grid.add_column(justify="right" if column_alignment == ">" else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return Padding(grid, (0, 0, 0, indent), expand=False)
