"""The `fitprobe` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from fitprobe import __version__
from fitprobe.commands import attach, diff, report, run, watch, why
from fitprobe.commands.arguments import EXIT_USAGE_ERROR, Parser, UsageError, print_error
from fitprobe.tracefile.reader import TraceError

COMMANDS = (run, attach, report, why, diff, watch)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    try:
        arguments = parser.parse_args(argv)
        if arguments.execute is None:
            parser.print_help(sys.stderr)
            return EXIT_USAGE_ERROR
        exit_status: int = arguments.execute(arguments)
        sys.stdout.flush()
    except (UsageError, TraceError) as error:
        print_error(str(error))
        return EXIT_USAGE_ERROR
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`; without the redirection, the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return exit_status


def _build_parser() -> Parser:
    parser = Parser(
        prog="fitprobe",
        description="Find what makes a training job's memory grow.",
        epilog="examples:\n  fitprobe run train.py\n  fitprobe report trace.bin\n\n"
        "exit status: 0 reported, 1 over the --fail-over limit, 2 bad input",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fitprobe {__version__}")
    parser.set_defaults(execute=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        command.register_command(commands)
    return parser
