"""Displays the report at the end of a traced block: as cell output in a notebook, otherwise on stderr."""

import sys
from contextlib import suppress
from typing import Any

from fitprobe.analysis.results import Report
from fitprobe.report import terminal
from fitprobe.report.outlines.single_process import build_outline


def display_report(report: Report) -> None:
    shell = _get_notebook_shell()
    if shell is not None:
        from fitprobe.report import html  # matplotlib and Jinja2 are imported only in a notebook

        # This outline is not detailed, so it has no retainer graph, whose subprocesses would delay the cell.
        blocks = list(build_outline(report))
        shell.display_pub.publish(
            {"text/html": html.render_fragment(blocks), "text/plain": terminal.render_terminal(blocks)}
        )
        return
    # A stream that is closed, full or None must not fail a job that has finished training.
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("\n" + terminal.render_terminal(build_outline(report), sys.stderr))
        sys.stderr.flush()


def _get_notebook_shell() -> Any:
    """Return the IPython shell if it runs in a kernel, otherwise None: a terminal shell cannot display HTML."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None
