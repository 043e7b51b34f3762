"""The `requires` marker, which skips a test when a library that it needs is not installed."""

import signal
from importlib.util import find_spec

import pytest

# A shell starts background commands with SIGINT ignored; the jobs that tests interrupt would inherit that setting.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="MODULE",
        help="exit with an error if MODULE is not installed, so that no test is skipped because it is missing",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "requires(*modules): skip the test unless these modules are installed")
    config.addinivalue_line("markers", "exhaustive: slow, and run only with `-m exhaustive`")
    if missing := find_missing_modules(config.getoption("require")):
        raise pytest.UsageError(f"--require: not installed: {', '.join(missing)}")


def pytest_collection_modifyitems(items):
    for item in items:
        if missing := find_missing_modules(name for marker in item.iter_markers("requires") for name in marker.args):
            item.add_marker(pytest.mark.skip(reason=f"not installed: {', '.join(missing)}"))


def find_missing_modules(names):
    return [name for name in dict.fromkeys(names) if find_spec(name) is None]
