import pytest
from support.synthetic import build_finding, build_leaking_report, get_json_report, run_command, write_trace

from fitprobe.analysis.comparison import ChangeStatus, compare_reports
from fitprobe.analysis.results import FindingKind
from fitprobe.tracefile.fields import Location
from fitprobe.units import MB


@pytest.mark.parametrize(
    ("before", "after", "status", "conclusion"),
    [
        ({}, {"leak": 0}, "gone", "FIXED"),
        ({"leak": 0}, {}, "new", "WORSE"),
        ({}, {"leak": 5 * MB, "epochs": 40}, "smaller", "BETTER"),
        ({"epochs": 40}, {"leak": 20 * MB}, "larger", "WORSE"),
        ({}, {"line": 70, "epochs": 30}, "same", "UNCHANGED"),
        ({}, {"root_name": "renamed"}, "same", "UNCHANGED"),
        ({}, {"epochs": 1}, "gone", "INCONCLUSIVE"),
    ],
)
def test_finding_status_and_conclusion(tmp_path, before, after, status, conclusion):
    traces = write_trace(tmp_path / "before.bin", **before), write_trace(tmp_path / "after.bin", **after)
    assert [change["status"] for change in get_json_report("diff", *traces)["changes"]] == [status]
    assert run_command("diff", *traces).stdout.splitlines()[1].startswith(conclusion)


@pytest.mark.parametrize("format_name", ["terminal", "markdown", "html"])
def test_new_finding_is_shown_with_version_changes(tmp_path, format_name):
    before = write_trace(tmp_path / "before.bin", leak=0, keras="3.15.1")
    output = run_command("diff", before, write_trace(tmp_path / "after.bin"), "--format", format_name).stdout
    for expected in ("NEW:", "kept[*]", "Versions that differ", "3.15.1", "3.16.0"):
        assert expected in output


def test_types_table_shows_difference_in_growth(tmp_path):
    before, after = write_trace(tmp_path / "before.bin", epochs=10), write_trace(tmp_path / "after.bin", epochs=4)
    assert get_json_report("diff", before, after)["types"] == [
        {"type": "numpy.ndarray", "count": -6, "bytes": -60 * MB}
    ]
    output = " ".join(run_command("diff", before, after).stdout.split())
    assert "Growth by type, after minus before bytes objects type -60.0 MB -6 numpy.ndarray" in output
    assert "Growth by type" not in run_command("diff", before, before).stdout


def get_changes(finding_after, step_counts):
    return compare_reports(build_leaking_report(), build_leaking_report(findings=(finding_after,)), step_counts).changes


def test_rates_in_different_steps_are_converted():
    [change] = get_changes(build_finding(step="batch", bytes_per_step=MB), {"epoch": 3, "batch": 30})
    assert (change.status, change.step, change.after_bytes) == (ChangeStatus.SAME, "epoch", 10 * MB)


def test_totals_are_compared_without_common_step():
    [change] = get_changes(build_finding(step="round", bytes=300 * MB), {"round": 3})
    assert (change.status, change.step, change.before_bytes) == (ChangeStatus.LARGER, "", 100 * MB)


def test_growth_that_becomes_one_off_is_smaller():
    [change] = get_changes(build_finding(kind=FindingKind.ONE_OFF), {"epoch": 10})
    assert (change.status, change.after_bytes) == (ChangeStatus.SMALLER, 0)


def test_different_finding_with_same_cause_is_not_matched():
    other = build_finding(id="other", retainer="best[*]", location=Location("sweep.py", 22, "", "best.append(weights)"))
    assert [change.status for change in get_changes(other, {"epoch": 10})] == [ChangeStatus.NEW, ChangeStatus.GONE]
