"""Jobs without regular epochs, and jobs that are killed before they finish."""

import signal

import pytest
from support.jobs import run_program


@pytest.fixture(scope="module")
def killed_job(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("killed"), "killed_in_first_epoch.py", status=-signal.SIGKILL)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("loops"), "irregular_workloads.py").results


@pytest.mark.requires("tensorflow")
def test_job_killed_in_first_epoch_reports_cause_retainer_and_line(killed_job):
    finding = killed_job.finding
    assert (killed_job.report["verdict"], killed_job.report["complete"]) == ("leak", False)
    assert (finding["cause"], finding["retainer"], finding["step"]) == ("eager-tensors", "activations[*]", "batch")
    assert finding["location"]["line"] in killed_job.expected_lines
    # There are only seven batches, and a sample may include the tensor of the next one.
    assert finding["bytes_per_step"] == pytest.approx(64e6, rel=0.35)


@pytest.mark.requires("tensorflow")
def test_killed_job_has_out_of_memory_forecast(killed_job):
    forecast = killed_job.report["forecast"]
    assert forecast["text"].startswith("out of memory near batch")
    assert 8 < forecast["at_step"] <= forecast["limit_bytes"] / 55e6


@pytest.mark.parametrize(
    ("unit", "step_count"), [("predict", 100), ("fit", 100), ("gradient step", 600), ("episode", 200)]
)
@pytest.mark.requires("tensorflow")
def test_loop_is_diagnosed_in_its_step_unit(reports, unit, step_count):
    (finding,) = reports[unit]["findings"]
    assert (finding["retainer"], finding["step"]) == ("run_loop() local frames[*]", unit)
    assert finding["bytes_per_step"] == pytest.approx(60e6 / step_count, rel=0.15)


@pytest.mark.parametrize(
    ("name", "expected_bytes"), [("late", 60e6), ("periodic", 60e6), ("slow", 50e6), ("validation", 60e6)]
)
@pytest.mark.requires("tensorflow")
def test_irregular_or_slow_leak_is_found(reports, name, expected_bytes):
    (finding,) = reports[name]["findings"]
    assert (reports[name]["verdict"], finding["retainer"].rpartition(".")[2].split()[-1]) == ("leak", "retained[*]")
    assert finding["bytes"] == pytest.approx(expected_bytes, rel=0.25)


@pytest.mark.requires("tensorflow")
def test_bounded_buffer_is_clean(reports):
    assert (reports["bounded"]["verdict"], reports["bounded"]["findings"]) == ("clean", [])


def test_confirmed_leak_prints_one_warning_while_job_runs(tmp_path):
    job = run_program(tmp_path, "leak_warning.py")
    warning, next_line, *_ = job.stderr.splitlines()
    assert warning.startswith("fitprobe: memory is growing, +10")
    assert f"retained[*] ({job.script.name}:{job.expected_lines[0]})" in warning
    assert next_line == "last line of the block"
