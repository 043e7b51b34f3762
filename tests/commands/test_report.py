import os
import subprocess
import sys

import pytest
from msgspec.structs import replace
from support.synthetic import (
    FITPROBE,
    encode_trace,
    get_json_report,
    get_usage_error,
    run_command,
    run_process,
    write_trace,
)

from fitprobe.cli import main
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Retainer, RootKind
from fitprobe.units import MB


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.bin")


def test_leak_is_reported_with_status_0(trace):
    result = run_command("report", trace)
    assert result.returncode == 0
    assert "LEAK" in result.stdout and "train.py:7" in result.stdout


def test_json_has_documented_keys_and_values(trace):
    report = get_json_report("report", trace)
    assert (report["schema"], report["verdict"], report["complete"]) == (1, "leak", True)
    [finding] = report["findings"]
    assert (finding["cause"], finding["kind"], finding["step"]) == ("python-objects", "growth", "epoch")
    assert (finding["retainer"], finding["location"]["line"]) == ("kept[*]", 7)
    assert finding["bytes_per_step"] == pytest.approx(10 * MB, rel=0.01)


@pytest.mark.parametrize(("leak", "verdict"), [(0, "clean"), (MB // 2, "inconclusive"), (10 * MB, "leak")])
def test_attached_trace_is_not_clean_while_it_grows(tmp_path, leak, verdict):
    trace = write_trace(tmp_path / "trace.bin", leak=leak, is_attached=True)
    assert get_json_report("report", trace)["verdict"] == verdict


@pytest.mark.parametrize(
    ("name", "expected_prefix"),
    [("a.html", "<!DOCTYPE"), ("a.md", "## fitprobe"), ("a.json", "{"), ("a.log", "LEAK  ")],
)
def test_output_suffix_selects_format(trace, name, expected_prefix):
    assert run_command("report", trace, "-o", trace.with_name(name)).stdout == ""
    assert trace.with_name(name).read_text("utf-8").startswith(expected_prefix)


def test_output_does_not_overwrite_trace(trace):
    assert "would overwrite" in get_usage_error("report", trace, "-o", trace)
    assert get_json_report("report", trace)["verdict"] == "leak"


@pytest.mark.parametrize("name", ["terminal", "markdown", "json"])
def test_text_formats_load_no_large_library_and_support_ascii_stdout(trace, name):
    arguments = [sys.executable, "-X", "importtime", "-m", "fitprobe", "report", trace, "--format", name]
    result = run_process(arguments, trace.parent, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "msgspec" in imported
    assert not imported & {"tensorflow", "keras", "scipy", "matplotlib", "jinja2", "memray"}


def test_broken_pipe_causes_no_traceback(trace):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = subprocess.run([*FITPROBE, "report", trace], stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("name", ["report", "run", "why", "diff", "watch"])
def test_help_has_example(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"examples:\n  fitprobe {name} " in capsys.readouterr().out


@pytest.mark.parametrize("command_template", ["report {}", "watch {}", "why {} list", "diff {} {}"])
@pytest.mark.parametrize(
    ("content", "reason"), [(None, "cannot read"), (b"", "is empty"), (b"PK" * 50, "not a fitprobe")]
)
def test_invalid_file_is_usage_error(tmp_path, monkeypatch, command_template, content, reason):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "bad.bin").write_bytes(content)
    assert reason in get_usage_error(*command_template.replace("{}", "bad.bin").split())


def test_invalid_options_are_usage_errors(trace):
    assert "invalid choice" in get_usage_error("report", trace, "--format", "pdf")
    assert "invalid choice" in get_usage_error("repot")
    assert "required" in get_usage_error("report")
    assert "cannot write" in get_usage_error("report", trace, "-o", trace.parent / "absent" / "a.md")
    assert r"a\n\x1b[2J" in get_usage_error("report", "a\n\x1b[2J")


@pytest.mark.parametrize(("first", "last"), [("epoch 2", "epoch 8"), ("Epoch2", "epoch:8")])
def test_range_report_counts_only_growth_in_range(trace, first, last):
    report = get_json_report("report", trace, "--from", first, "--to", last)
    assert (report["first"], report["last"], report["steps"]) == ("epoch 2", "epoch 8", 6)
    assert report["growth_bytes"] == report["findings"][0]["bytes"] == 60 * MB


def test_adjacent_boundaries_give_heap_diff(trace):
    diff = get_json_report("report", trace, "--from", "epoch 4", "--to", "epoch 5")["heap_diff"]
    assert diff["retainers"] == [{"label": "kept[*]", "bytes": 10 * MB}]
    assert diff["types"] == [{"type": "numpy.ndarray", "count": 1, "bytes": 10 * MB}]
    assert "+10.0 MB  kept[*]" in run_command("report", trace, "--from", "epoch 4", "--to", "epoch 5").stdout


def test_heap_diff_ignores_retainer_outside_scope_of_first_snapshot(trace):
    original = read_trace(trace)
    library = Retainer(9, -1, Edge(EdgeKind.MODULE, "linecache.cache"), RootKind.LIBRARY, "dict", 1, 30 * MB)
    scoped_snapshots = [replace(snapshot, is_full_heap=False) for snapshot in original.snapshots[:5]]
    full_snapshots = [
        replace(snapshot, retainers=(*snapshot.retainers, library)) for snapshot in original.snapshots[5:]
    ]
    trace.write_bytes(encode_trace([original.start, *original.samples, *scoped_snapshots, *full_snapshots]))
    diff = get_json_report("report", trace, "--from", "epoch 4", "--to", "epoch 5")["heap_diff"]
    assert diff["retainers"] == [{"label": "kept[*]", "bytes": 10 * MB}]


def test_range_report_notes_substituted_snapshots(tmp_path):
    sparse = write_trace(tmp_path / "sparse.bin", snapshot_every=5)
    output = run_command("report", sparse, "--from", "epoch 6", "--to", "epoch 7").stdout
    assert "lack snapshots" in output and "epoch 5 to epoch 10" in output
    without_snapshots = write_trace(tmp_path / "without_snapshots.bin", snapshot_every=None)
    assert "cannot be compared" in run_command("report", without_snapshots, "--from", "epoch 6").stdout


def test_range_between_snapshots_gets_proportional_growth(tmp_path):
    sparse = write_trace(tmp_path / "sparse.bin", snapshot_every=10)
    [finding] = get_json_report("report", sparse, "--from", "epoch 2", "--to", "epoch 7")["findings"]
    assert (finding["retainer"], finding["bytes"]) == ("kept[*]", pytest.approx(50 * MB, rel=0.01))


def test_invalid_boundary_error_lists_valid_boundaries(trace):
    assert "there are start, epoch 1, " in get_usage_error("report", trace, "--from", "epoch 99")
    assert "epoch 2 does not come after epoch 5" in get_usage_error(
        "report", trace, "--from", "epoch 5", "--to", "epoch 2"
    )


def test_directory_report_identifies_leaking_workers(tmp_path):
    for rank, leak in enumerate([0, 10 * MB, 20 * MB]):
        write_trace(tmp_path / f"w{rank}.bin", leak=leak, worker=f"worker {rank}")
    (tmp_path / "notes.txt").write_text("not a trace")
    report = get_json_report("report", tmp_path)
    assert [entry["report"]["verdict"] for entry in report["workers"]] == ["clean", "leak", "leak"]
    [finding] = report["findings"]
    assert (finding["workers"], finding["bytes"]) == (["w2.bin (worker 2)", "w1.bin (worker 1)"], 200 * MB)
    for name in ("terminal", "markdown", "html"):
        assert "2 of 3 workers" in run_command("report", tmp_path, "--format", name).stdout


def test_unreadable_worker_trace_prevents_clean_verdict(tmp_path):
    complete_trace = write_trace(tmp_path / "a.bin", leak=0)
    (tmp_path / "b.bin").write_bytes(complete_trace.read_bytes()[:25])
    report = get_json_report("report", tmp_path)
    assert (report["verdict"], report["complete"]) == ("inconclusive", False)
    assert "b.bin" in report["unread"][0]
    assert run_command("report", tmp_path, "--fail-over", "50MB").returncode == 2


def test_duplicate_trace_argument_counts_once(trace):
    assert "workers" not in get_json_report("report", trace, trace.parent)


def test_directory_without_traces_is_usage_error(tmp_path):
    assert "holds no trace" in get_usage_error("report", tmp_path)
