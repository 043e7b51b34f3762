"""The `fitprobe` marker. Imports are deferred: pytest loads this in every project that has fitprobe installed."""

from __future__ import annotations

import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fitprobe.analysis.growth_limit import GrowthLimit
    from fitprobe.session import Session

MARKER_SIGNATURE = "fitprobe(fail_over, *, path=None, snapshot_every=None)"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f'{MARKER_SIGNATURE}: fail the test when its memory grows by more than a limit such as "50MB" or "1MB/epoch"',
    )


# An old-style wrapper, because `wrapper=True` would prevent pytest from starting with pluggy before 1.1.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    marker = item.get_closest_marker("fitprobe")
    if marker is None:
        yield
        return
    try:
        limit, session, temporary_path = _create_session(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        outcome = yield
        reason = str(error).removeprefix(f"{_create_session.__name__}() ")
        _fail_test(outcome, f"fitprobe: the marker is {MARKER_SIGNATURE}: {reason}")
        return
    session.__enter__()
    exception_info = (None, None, None)
    try:
        outcome = yield  # an old-style wrapper receives the test's exception in the result; it is not raised here
        exception_info = outcome.excinfo or exception_info
    finally:
        session.__exit__(*exception_info)
    # A test that failed or was skipped keeps its original outcome.
    failure_message = _get_failure_message(limit, session) if outcome.excinfo is None else ""
    if failure_message:
        _fail_test(outcome, failure_message)
    elif temporary_path is not None:
        (session.path or temporary_path).unlink(missing_ok=True)


def _create_session(
    fail_over: str, *, path: str | Path | None = None, snapshot_every: int | None = None
) -> tuple[GrowthLimit, Session, Path | None]:
    """Return the limit, an unstarted session, and the trace path if it is temporary, for the marker's arguments."""
    from uuid import uuid4

    from fitprobe import trace
    from fitprobe.analysis.growth_limit import parse_limit
    from fitprobe.tracefile.paths import is_null_device

    limit = parse_limit(str(fail_over))
    path = None if path and is_null_device(Path(path)) else path  # the limit check reads the trace file
    trace_path = Path(path or Path(tempfile.gettempdir(), f"fitprobe-{uuid4().hex[:12]}.bin"))
    return (
        limit,
        trace(path=trace_path, snapshot_every=snapshot_every, print_report=False),
        None if path else trace_path,
    )


def _get_failure_message(limit: GrowthLimit, session: Session) -> str:
    """Return the failure message for `session`, or "" if its growth is within `limit`."""
    from fitprobe.analysis.growth_limit import LimitStatus, check_growth_limit
    from fitprobe.report import terminal
    from fitprobe.report.outlines.single_process import build_outline
    from fitprobe.tracefile.reader import read_trace

    if session.result is None or session.path is None:
        return "fitprobe: the test could not be traced; see its captured stderr for the reason"
    limit_check = check_growth_limit(limit, session.result, read_trace(session.path))
    if limit_check.status is LimitStatus.WITHIN:
        return ""
    report_text = terminal.render_terminal(build_outline(session.result))
    return f"fitprobe: {limit_check.message}\n\n{report_text}\nThe trace is in {session.path}"


def _fail_test(outcome: Any, message: str) -> None:
    error = pytest.fail.Exception(message, pytrace=False)
    if not hasattr(outcome, "force_exception"):  # before pluggy 1.1, a wrapper can fail a hook call only by raising
        raise error
    outcome.force_exception(error)
