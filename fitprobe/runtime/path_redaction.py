"""Removes the home directory and the user name from file paths."""

import functools
import os
import re

_HOME_DIRECTORY_PATTERN = re.compile(r"^(/home/|/Users/)[^/$]+(?=/)")


def redact_path(path: str) -> str:
    """Return `path` with its private components replaced by `~`, `${USER}` or `/home/*`, which a shell expands."""
    directory, separator, filename = path.rpartition(os.sep)
    directory += separator
    home = os.path.expanduser("~")
    for prefix in _list_home_prefixes(home):
        if directory.startswith(prefix):
            directory = "~" + os.sep + directory.removeprefix(prefix)
            break
    # Not `getpass.getuser`: its fallback, the password database, can be a network service.
    user_names = [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "USERNAME")]
    if _HOME_DIRECTORY_PATTERN.match(home + os.sep):
        user_names.append(os.path.basename(home))
    if pattern := "|".join(re.escape(name) for name in user_names if name):
        directory = re.sub(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", "${USER}", directory)
    return _HOME_DIRECTORY_PATTERN.sub(r"\1*", directory) + filename


@functools.lru_cache(maxsize=1)
def _list_home_prefixes(home: str) -> list[str]:
    directories = (home.rstrip(os.sep), os.path.realpath(home).rstrip(os.sep)) if os.path.isabs(home) else ()
    return [directory + os.sep for directory in directories if directory]
