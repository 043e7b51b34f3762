"""Quotes lines of source code without their strings, comments and long numbers."""

import functools
import io
import linecache
import re
import sys
import tokenize
from collections.abc import Iterator
from contextlib import suppress

from fitprobe.runtime.path_redaction import redact_path
from fitprobe.tracefile.fields import Location

MAX_SOURCE_LENGTH = 200
MIN_PRIVATE_DIGITS = 9  # a number of this length is masked unless it is round
ROUND_FACTOR_LIMIT = 1000  # a round number is a smaller factor times a power of ten or of two
MASK = "..."

_STRING_START = re.compile(r"""(\w*)('''|\"\"\"|'|")""")

Position = tuple[int, int]  # line number and column


def escape_surrogates(text: str) -> str:
    """Return `text` with lone surrogates escaped, since a file name can contain undecodable bytes."""
    return text.encode(errors="backslashreplace").decode()


def build_location(filename: str, line_number: int, function: str = "") -> Location:
    source = "".join(linecache.getlines(filename))
    if source and function.isidentifier() and function not in source:  # a code object that was renamed at run time
        function = ""
    masked_line = _mask_lines(source).get(line_number, "").strip()[:MAX_SOURCE_LENGTH]
    return Location(
        escape_surrogates(format_filename(filename)), max(line_number, 0), function, escape_surrogates(masked_line)
    )


def format_filename(filename: str) -> str:
    """Return the name of a notebook cell, or else the redacted path."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    cell_name = shell and shell.compile.format_code_name(filename)
    return " ".join(cell_name) if cell_name else redact_path(filename)


@functools.lru_cache(maxsize=32)
def _mask_lines(source: str) -> dict[int, str]:
    """Rebuild each line from its masked tokens. From the first token error on, lines are omitted."""
    lines: dict[int, str] = {}
    pending_lines: dict[int, str] = {}
    previous_end = (0, 0)
    with suppress(tokenize.TokenError, SyntaxError, ValueError):
        for text, start, end in _mask_tokens(source):
            if text == "\n":
                lines |= pending_lines
                pending_lines.clear()
                continue
            text = " " * (start[1] - previous_end[1] if start[0] == previous_end[0] else 0) + text
            for line_number, part in enumerate(text.split("\n"), start[0]):
                pending_lines[line_number] = pending_lines.get(line_number, "") + part
            previous_end = end
    return lines


def _mask_tokens(source: str) -> Iterator[tuple[str, Position, Position]]:
    # A backslash before a brace in an f-string makes the tokenizer emit a SyntaxWarning.
    source = source.replace("\\{", " {").replace("\\}", " }")
    open_strings: list[tokenize.TokenInfo] = []  # f-strings and t-strings nest from Python 3.12
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        token_type = tokenize.tok_name[token.type]
        if token_type.endswith("STRING_START"):
            open_strings.append(token)
        elif token_type.endswith("STRING_END"):
            start_token = open_strings.pop()
            if not open_strings:
                yield _mask_string(start_token, token.end), start_token.start, token.end
        elif open_strings:
            continue
        elif token_type == "STRING":
            yield _mask_string(token, token.end), token.start, token.end
        elif token_type == "NUMBER":
            yield MASK if _is_private_number(token.string) else token.string, token.start, token.end
        elif token_type in ("NAME", "OP"):
            yield token.string, token.start, token.end
        elif token_type in ("NEWLINE", "NL"):
            yield "\n", token.start, token.end
        elif token_type == "ERRORTOKEN" and _STRING_START.match(token.string):  # Python 3.11 would resume inside it
            raise tokenize.TokenError(f"unterminated string at line {token.start[0]}")


def _mask_string(start_token: tokenize.TokenInfo, end: Position) -> str:
    match = _STRING_START.match(start_token.string)
    assert match is not None
    prefix, quote = match.groups()
    if "f" in prefix.lower() and start_token.string.replace("{{", "").count("{") > start_token.string.count("}"):
        raise tokenize.TokenError(f"Python 3.11 ends the f-string at line {end[0]} inside a replacement field")
    return prefix + quote + MASK + f"\n{MASK}" * (end[0] - start_token.start[0]) + quote


def _is_private_number(literal: str) -> bool:
    literal = literal.lower()
    if literal.startswith(("0x", "0o", "0b")):
        value = int(literal, 0)
    else:
        value = int(re.sub(r"\D", "", literal.partition("e")[0])[:MAX_SOURCE_LENGTH])
    if value < 10 ** (MIN_PRIVATE_DIGITS - 1):
        return False
    odd_factor = value // (value & -value)
    while value % 10 == 0:
        value //= 10
    return min(value, odd_factor) >= ROUND_FACTOR_LIMIT
