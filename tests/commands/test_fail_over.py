import pytest
from support.synthetic import build_finding, build_healthy_report, get_usage_error, run_command, write_trace

from fitprobe.analysis.growth_limit import GrowthLimit, LimitStatus, check_growth_limit, parse_limit
from fitprobe.analysis.results import FindingKind
from fitprobe.tracefile.reader import read_trace
from fitprobe.units import MB


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        *((text, GrowthLimit(50 * MB)) for text in ("50MB", "50mb", "50 MB", " 50M ", ".05GB", "50000000B")),
        ("1.5GiB", GrowthLimit(3 * 2**29)),
        ("512Mi", GrowthLimit(2**29)),
        ("0", GrowthLimit(0)),
        ("1MB/epoch", GrowthLimit(MB, "epoch")),
        ("200 kB per model call", GrowthLimit(200_000, "model call")),
    ],
)
def test_parse_limit_accepts_common_spellings(text, limit):
    assert parse_limit(text) == limit


@pytest.mark.parametrize("text", ["", "50", "MB", "-1MB", "1MB/", "1,5GB", "nanMB", "50 apples", "9" * 400 + "MB"])
def test_malformed_limit_is_usage_error(text):
    assert "such as 50MB" in get_usage_error("report", "trace.bin", f"--fail-over={text}")


@pytest.mark.parametrize(
    ("exceeded_limit", "sufficient_limit"),
    [
        ("50MB", "150MB"),
        ("9MB/epoch", "11MB/Epochs"),
        ("9MB/step", "11MB/step"),
        ("900kB/batch", "1.1MB/batches"),
        ("4.5MB/s", "5.5MB/second"),
        ("16GB/h", "20GB/hour"),
    ],
)
def test_growth_is_converted_to_unit_of_limit(tmp_path, exceeded_limit, sufficient_limit):
    trace = write_trace(tmp_path / "trace.bin")
    failed, passed = (
        run_command("report", trace, "--fail-over", limit) for limit in (exceeded_limit, sufficient_limit)
    )
    assert (failed.returncode, passed.returncode) == (1, 0)
    assert "over the limit" in failed.stderr and "kept[*]" in failed.stdout


def test_healthy_job_passes_zero_limit(tmp_path):
    assert run_command("report", write_trace(tmp_path / "trace.bin", leak=0), "--fail-over", "0").returncode == 0


@pytest.mark.parametrize("limit", ["50MB", "1MB/epoch"])
def test_inconclusive_run_exits_with_status_2(tmp_path, limit):
    result = run_command("report", write_trace(tmp_path / "trace.bin", epochs=1), "--fail-over", limit)
    assert result.returncode == 2 and "too short" in result.stderr


def test_unit_absent_from_run_exits_with_status_2(tmp_path):
    result = run_command("report", write_trace(tmp_path / "trace.bin", leak=0), "--fail-over", "1MB/epoc")
    assert result.returncode == 2 and "only by epoch, batch" in result.stderr


def test_one_off_finding_counts_against_total_but_not_rate(tmp_path):
    trace = read_trace(write_trace(tmp_path / "trace.bin", leak=0))
    report = build_healthy_report(findings=(build_finding(kind=FindingKind.ONE_OFF),))
    assert check_growth_limit(GrowthLimit(50 * MB), report, trace).status is LimitStatus.OVER
    assert check_growth_limit(GrowthLimit(MB, "epoch"), report, trace).status is LimitStatus.WITHIN


def test_one_worker_over_limit_fails_job(tmp_path):
    write_trace(tmp_path / "good.bin", leak=0)
    write_trace(tmp_path / "bad.bin")
    result = run_command("report", tmp_path, "--fail-over", "1MB/epoch")
    assert result.returncode == 1
    assert "bad.bin: growth of 10.0 MB per epoch" in result.stderr and "good.bin" not in result.stderr


@pytest.mark.parametrize(("limit", "status"), [("25MB/epoch", 1), ("35MB/epoch", 0), ("200MB", 1), ("400MB", 0)])
def test_limit_applies_to_sum_of_workers(tmp_path, limit, status):
    for index in range(3):
        assert run_command("report", write_trace(tmp_path / f"{index}.bin"), "--fail-over", limit).returncode == 0
    result = run_command("report", tmp_path, "--fail-over", limit)
    assert result.returncode == status and "sum of all workers: growth of" in result.stderr


@pytest.mark.parametrize("kept_bytes", [0, 3, 12])
def test_unreadable_trace_in_directory_exits_with_status_2(tmp_path, kept_bytes):
    contents = write_trace(tmp_path / "trace.bin", leak=0).read_bytes()
    (tmp_path / "model.bin").write_bytes(b"weights")
    assert run_command("report", tmp_path, "--fail-over", "1MB/epoch").returncode == 0
    (tmp_path / "trace.1.bin").write_bytes(contents[:kept_bytes])
    result = run_command("report", tmp_path, "--fail-over", "1MB/epoch")
    assert result.returncode == 2 and "trace.1.bin" in result.stderr
