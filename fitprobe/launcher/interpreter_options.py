"""The options of the `python` command that started this process."""

import re
from collections.abc import Sequence

# Flags without a value, then at most one option whose value is the rest of the argument or the next argument.
_SHORT_OPTIONS = re.compile(r"-(?=[^-])(?P<flags>[^cmWX]*)(?:(?P<option>[cmWX])(?P<value>.*))?", re.DOTALL)


def parse_interpreter_options(command_line: Sequence[str]) -> list[str]:
    """Return the options before the script, `-m` or `-c`.

    `sys.flags` cannot replace this: it omits `-u`, and does not distinguish options from environment variables.
    """
    options: list[str] = []
    arguments = iter(command_line[1:])
    for argument in arguments:
        if argument == "--check-hash-based-pycs":
            options += [argument, next(arguments)]
            continue
        if (match := _SHORT_OPTIONS.fullmatch(argument)) is None:
            break
        if match["option"] in ("c", "m"):
            return [*options, f"-{match['flags']}"] if match["flags"] else options
        options += [argument, next(arguments)] if match["option"] and not match["value"] else [argument]
    return options
