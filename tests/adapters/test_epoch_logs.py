"""The `epoch_logs` option, tested with the example in docs/dashboards.md."""

import csv

import pytest
from support.jobs import run_program
from support.synthetic import read_documented_blocks

pytestmark = pytest.mark.requires("tensorflow")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dashboards")
    [example] = read_documented_blocks("dashboards.md", "python")
    (directory / "example.py").write_text(example)
    run_program(directory, "epoch_logs.py", directory / "example.py")
    return directory


def test_csv_logger_records_memory_per_epoch(output_directory):
    with (output_directory / "log.csv").open() as file:
        first, *_, penultimate, last = csv.DictReader(file)
    assert float(last["memory_mb"]) - float(penultimate["memory_mb"]) == pytest.approx(40, abs=15)
    assert float(last["memory_mb"]) > float(first["memory_mb"])
    assert float(last["memory_growth_mb"]) > 25


def test_tensorboard_records_memory_per_epoch(output_directory):
    # TensorBoard's event reader would import TensorFlow into this process.
    events = b"".join(path.read_bytes() for path in (output_directory / "logs" / "train").glob("events.*"))
    assert events.count(b"epoch_memory_mb") == events.count(b"epoch_memory_growth_mb") == 5
