"""The --format and -o options."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Protocol, TypeVar

from msgspec import Struct

from fitprobe.commands.arguments import Parser, UsageError
from fitprobe.report import json, markdown, terminal
from fitprobe.report.blocks import Block
from fitprobe.runtime.distributed import insert_worker_name
from fitprobe.tracefile.discovery import is_trace
from fitprobe.tracefile.paths import DEFAULT_NAME, is_special_file, reserve_path

FORMATS_BY_SUFFIX = {".txt": "terminal", ".json": "json", ".html": "html", ".md": "markdown"}

Result = TypeVar("Result", bound=Struct)
Subject = TypeVar("Subject", contravariant=True)


class Outline(Protocol[Subject]):
    def __call__(self, result: Subject, /, *, detailed: bool) -> Iterable[Block]: ...


def add_output_options(parser: Parser) -> None:
    parser.add_argument(
        "--format", choices=FORMATS_BY_SUFFIX.values(), help="default: as -o's suffix says, else terminal"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write to this file instead of printing")


def add_trace_option(parser: Parser) -> None:
    parser.add_argument(
        "-o", "--output", default=DEFAULT_NAME, metavar="TRACE", help="a file or a directory; default: %(default)s"
    )


def reserve_output_path(requested_path: str) -> Path:
    file = Path(requested_path, DEFAULT_NAME) if requested_path.endswith(("/", os.sep)) else Path(requested_path)
    try:
        if is_special_file(file):
            raise UsageError(f"{file} is not a regular file, and the report is made by reading the trace back")
        return reserve_path(insert_worker_name(file / DEFAULT_NAME if file.is_dir() else file))
    except OSError as error:
        raise UsageError(f"cannot write {requested_path}: {error.strerror}") from None


def write_output(result: Result, build_outline: Outline[Result], arguments: argparse.Namespace) -> None:
    file: Path | None = arguments.output
    format_name = arguments.format or FORMATS_BY_SUFFIX.get(file.suffix.lower() if file else "", "terminal")
    if file is None:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(
            _render_result(result, build_outline, format_name, sys.stdout)
            .encode(encoding, "xmlcharrefreplace")
            .decode(encoding)
        )
        return
    if is_trace(file):
        raise UsageError(f"{file} is a trace, and -o would overwrite it")
    try:
        file.write_text(_render_result(result, build_outline, format_name, None), "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None


def _render_result(result: Result, build_outline: Outline[Result], format_name: str, stream: IO[str] | None) -> str:
    if format_name == "json":
        return json.render_json(result)
    if format_name == "terminal":
        return terminal.render_terminal(build_outline(result, detailed=False), stream)
    if format_name == "markdown":
        return markdown.render_markdown(build_outline(result, detailed=True))
    from fitprobe.report import html  # importing matplotlib takes longer than rendering any other format

    return html.render_html(build_outline(result, detailed=True))
