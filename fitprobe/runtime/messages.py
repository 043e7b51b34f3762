"""Prints fitprobe's one-line messages."""

import sys
from contextlib import suppress


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so that it cannot move the cursor or break a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_message(message: str) -> None:
    """Write `message` to standard error as one line, without flushing, and ignore a stream that fails.

    The `warnings` module is not used, because the job may have turned warnings into errors.
    """
    with suppress(Exception):  # the job can close `sys.stderr`, or replace it with None or any object
        sys.stderr.write(f"fitprobe: {escape_control_characters(message)}\n")
