"""The --fail-over option."""

import argparse
from collections.abc import Sequence

from fitprobe.analysis.growth_limit import GrowthLimit, LimitCheck, LimitStatus, parse_limit
from fitprobe.commands.arguments import EXIT_OVER_LIMIT, EXIT_USAGE_ERROR, Parser, print_error


def add_limit_option(parser: Parser) -> None:
    parser.add_argument(
        "--fail-over",
        type=_parse_limit_argument,
        metavar="LIMIT",
        help="exit with 1 when growth is over this (50MB, 1MB/epoch), and with 2 when the run is too short to tell",
    )


def report_limit_checks(checks: Sequence[tuple[str, LimitCheck]]) -> int:
    """Print the failed checks, or all if none failed, each with its process name; return the worst exit status."""
    failed_checks = [(name, check) for name, check in checks if check.status is not LimitStatus.WITHIN]
    for name, check in failed_checks or checks:
        print_error(f"{name}: {check.message}" if name else check.message)
    if any(check.status is LimitStatus.OVER for _, check in failed_checks):
        return EXIT_OVER_LIMIT
    return EXIT_USAGE_ERROR if failed_checks else 0


def _parse_limit_argument(text: str) -> GrowthLimit:
    try:
        return parse_limit(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
