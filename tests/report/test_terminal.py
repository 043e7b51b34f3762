import io
import sys

import pytest
from support.synthetic import (
    ADVERSARIAL_TEXTS,
    build_finding,
    build_healthy_report,
    build_leaking_report,
    build_report_with_text,
)

from fitprobe.analysis.results import DeviceUse, FindingKind, FreedBy, LedgerEntry, Point
from fitprobe.report import terminal
from fitprobe.report.display import display_report
from fitprobe.report.outlines.single_process import build_outline
from fitprobe.report.sparkline import render_sparkline
from fitprobe.runtime.messages import escape_control_characters
from fitprobe.tracefile.fields import Location
from fitprobe.units import GB, MB


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def set_terminal_environment(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def render_report(report, stream=None):
    return terminal.render_terminal(build_outline(report), stream)


def render_without_wrapping(report):
    return " ".join(render_report(report).split())


def test_first_24_lines_contain_verdict_forecast_and_first_finding():
    lines = render_report(build_leaking_report(findings=(build_finding(), build_finding(title="Second")))).splitlines()
    first_screen = " ".join(" ".join(lines[:24]).split())
    for expected in (
        "LEAK",
        "▁▃▄▄▅▅▆▆▇▇█ 800 MB -> 926 MB, +10.0 MB per epoch",
        "out of memory near epoch 317",
        "retainer sweep.saved_weights[*]",
        "sweep.py:22 in run_round",
        "source self.saved_weights.append(self.model.get_weights())",
        "Keep only the best round",
        "not by gc.collect(), clear_session() or del model",
        "10 copies of the weights of model",
    ):
        assert expected in first_screen
    assert all(len(line) <= 80 and line == line.rstrip() for line in lines)


def test_wrapped_lines_are_indented():
    lines = render_report(build_leaking_report(script="a_sweep_with_a_long_name.py", summary="word " * 20)).splitlines()
    assert "   10 epochs in 10 s, tensorflow 2.22.1, keras 3.16.0" in lines
    assert lines[0].startswith("LEAK  word") and lines[1].startswith("      word")


def test_ledger_and_notes_follow_findings():
    text = render_report(build_leaking_report(notes=("memray is not installed.",)))
    expected_order = [
        "1. Copies",
        "Growth, 126 MB",
        "Types that grew",
        "Ruled out",
        "memray is not",
        "Tracing took",
    ]
    assert sorted(expected_order, key=text.index) == expected_order


def test_healthy_report_has_at_most_six_lines():
    lines = render_report(build_healthy_report()).splitlines()
    assert lines[1].startswith("CLEAN")
    assert len(lines) <= 6


def test_freed_by_separates_effective_from_ineffective_actions():
    report = build_leaking_report(findings=(build_finding(freed_by=FreedBy(True, True, False, True)),))
    assert "gc.collect(), clear_session() or a process for each round; not by del model" in render_without_wrapping(
        report
    )


def test_one_off_finding_omits_rate_and_unknown_fields():
    text = render_without_wrapping(
        build_leaking_report(findings=(build_finding(kind=FindingKind.ONE_OFF, retainer=None, location=None),))
    )
    assert "100 MB, once fix" in text


def test_out_of_memory_report_shows_ending_retainers_and_devices():
    report = build_leaking_report(
        ending="The job ran out of memory.",
        largest_holders=(LedgerEntry("cache[*]", 3 * GB),),
        devices=(DeviceUse("GPU:0", GB, 2 * GB, 3 * GB),),
    )
    for expected in ("The job ran out of memory.", "3.0 GB cache[*]", "GPU:0 +1.0 GB 2.0 GB 3.0 GB"):
        assert expected in render_without_wrapping(report)


def test_path_under_working_directory_is_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = build_leaking_report(findings=(build_finding(location=Location(str(tmp_path / "src" / "a.py"), 3)),))
    assert "line src/a.py:3" in render_without_wrapping(report)


def test_escape_sequences_require_tty_without_no_color(monkeypatch):
    assert "\x1b[" in render_report(build_leaking_report(), FakeTerminal())
    assert "\x1b" not in render_report(build_leaking_report(), io.StringIO())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in render_report(build_leaking_report(), FakeTerminal())


def test_ascii_stream_gets_ascii_sparkline_and_escaped_names(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stderr", stream)
    display_report(build_leaking_report(script="café.py"))
    assert rb"caf\xe9.py" in stream.buffer.getvalue()
    assert b"_-==++**##@" in stream.buffer.getvalue()


def test_report_reaches_stderr_when_stdout_is_closed(monkeypatch, capsys):
    closed_stream = io.TextIOWrapper(io.BytesIO())
    closed_stream.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed_stream)
        display_report(build_healthy_report())
    assert "CLEAN" in capsys.readouterr().err


@pytest.mark.parametrize("text", ADVERSARIAL_TEXTS)
def test_adversarial_text_is_escaped(text, monkeypatch):
    monkeypatch.setenv("COLUMNS", "110")
    output = render_report(build_report_with_text(text))
    assert f"retainer  {escape_control_characters(text)}\n" in output
    assert output.replace("\n", "").isprintable()


def test_sparkline_is_flat_for_noise():
    assert render_sparkline([Point(n, "", 800 * MB + n * 1000) for n in range(1000)]) == "▁" * 24
