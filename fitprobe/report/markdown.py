"""The Markdown renderer, for bug reports and pull requests."""

import re
from collections.abc import Iterable, Iterator

from fitprobe.report.blocks import Block, Field, Panel, Paragraph, Plot, Table, Title, Tree, split_code_spans
from fitprobe.report.formatting import format_node_size, format_node_type
from fitprobe.report.sparkline import render_sparkline
from fitprobe.runtime.messages import escape_control_characters

# An underscore inside a word is not markup, and escaping it would make identifiers hard to read in the source.
_INLINE_MARKUP = re.compile(r"[\\`*\[\]<|~&#$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKUP = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+>])")


def render_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join("\n".join(_render_block(block)) for block in blocks) + "\n"


def _render_block(block: Block) -> Iterator[str]:
    match block:
        case Title(subject, details):
            yield f"## fitprobe: {_render_text(subject)}"
            if details:
                yield f"\n{_escape_block_markup(_render_text(', '.join(details)))}"
        case Paragraph(text, _, label):
            yield (
                f"**{_render_text(label)}:** {_render_text(text)}"
                if label
                else _escape_block_markup(_render_text(text))
            )
        case Plot(report, caption):
            yield f"**Memory:** {render_sparkline(report.timeline)} {_render_text(caption)}"
        case Panel(title, size, fields):
            yield f"### {_render_prose(title)}\n\n{_escape_block_markup(_render_text(size))}\n"
            yield from map(_render_field, fields)
        case Table(title, rows, alignment, header):
            yield f"### {_render_text(title)}\n"
            yield _render_row(header or [""] * len(alignment))
            yield "|" + "".join("--:|" if column_alignment == ">" else ":--|" for column_alignment in alignment)
            yield from map(_render_row, rows)
        case Tree(title, nodes):
            yield f"### {_render_text(title)}\n"
            for node in nodes:
                description = f"{_render_text(format_node_type(node))}, {format_node_size(node)}"
                yield f"{'  ' * node.depth}- {_render_code(node.edge)} {description}"


def _render_field(field: Field) -> str:
    text = _render_code(field.text) if field.is_code else _escape_block_markup(_render_prose(field.text))
    return f"- **{_render_text(field.label)}:** {text}" if field.label else f"  - {text}"


def _render_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_render_text, cells))} |"


def _render_text(text: str) -> str:
    return _escape_inline_markup(escape_control_characters(text).strip())


def _escape_inline_markup(text: str) -> str:
    return _INLINE_MARKUP.sub(r"\\\g<0>", text)


def _render_prose(text: str) -> str:
    parts = enumerate(split_code_spans(escape_control_characters(text).strip()))
    return "".join(_render_code(part) if index % 2 else _escape_inline_markup(part) for index, part in parts)


def _escape_block_markup(markdown: str) -> str:
    """Escape a leading list or quote marker, which is markup only at the start of a line."""
    return _BLOCK_MARKUP.sub(r"\1\\\2", markdown)


def _render_code(text: str) -> str:
    """Return a code span whose delimiter is longer than any backtick sequence in `text`: spans have no escapes."""
    delimiter = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(delimiter) > 1 or not text else ""
    return f"{delimiter}{padding}{escape_control_characters(text)}{padding}{delimiter}"
