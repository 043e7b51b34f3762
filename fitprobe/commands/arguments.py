"""The parser, exit statuses and error output that the subcommands share."""

import argparse
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeAlias

from fitprobe.runtime.messages import print_message

EXIT_OVER_LIMIT = 1
EXIT_USAGE_ERROR = 2


class UsageError(Exception):
    """The command cannot be carried out as given. The message is one line for the user."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


def add_command(
    commands: Commands, name: str, summary: str, execute: Callable[[argparse.Namespace], int], *examples: str
) -> Parser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:\n" + textwrap.indent("\n".join(examples), "  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(execute=execute)
    return parser


def print_error(message: str) -> None:
    with suppress(OSError):  # in a shared log, the message belongs after the report
        sys.stdout.flush()
    print_message(message)
