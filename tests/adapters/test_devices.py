"""Device memory, tested without a GPU on logical devices and mocked statistics."""

import pytest
from support.jobs import run_program

from fitprobe.adapters.device_names import claim_device_name
from fitprobe.tracefile.reader import read_trace
from fitprobe.units import MB

RELATIVE_TOLERANCE = 0.25  # two rounds: a snapshot can be taken between a round's last line and its mark


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    environment = {
        "TF_XLA_FLAGS": "--tf_xla_enable_xla_devices",
        "CUDA_VISIBLE_DEVICES": "",
        "TF_ENABLE_ONEDNN_OPTS": "0",  # the oneDNN pool retries a failed allocation for 10 s
    }
    return run_program(tmp_path_factory.mktemp("devices"), "tf_devices.py", env=environment)


def get_finding(job, retainer):
    return next(finding for finding in job.results["leak"]["findings"] if finding["retainer"] == retainer)


@pytest.mark.requires("tensorflow")
def test_report_has_current_and_peak_bytes_per_device(job):
    assert job.results["leak"]["devices"] == [
        {"name": "XLA_CPU:0", "growth_bytes": 64 * MB, "current_bytes": 64 * MB, "peak_bytes": 65 * MB}
    ]


@pytest.mark.requires("tensorflow")
def test_accelerator_tensors_count_as_device_bytes(job):
    finding = get_finding(job, "features[*]")
    assert finding["device_bytes"] == pytest.approx(64 * MB, rel=RELATIVE_TOLERANCE)
    assert any("tensor on XLA_CPU:0" in line for line in finding["evidence"])


@pytest.mark.requires("tensorflow")
def test_tensors_on_second_logical_cpu_name_the_device_and_count_as_host_bytes(job):
    finding = get_finding(job, "host_tensors[*]")
    assert (finding["bytes"], finding["device_bytes"]) == (pytest.approx(32 * MB, rel=RELATIVE_TOLERANCE), 0)
    assert any("tensor on CPU:1" in line for line in finding["evidence"])


@pytest.mark.requires("tensorflow")
def test_host_and_devices_have_separate_ledgers(job):
    report = job.results["leak"]
    label = f"finding {report['findings'].index(get_finding(job, 'features[*]')) + 1}: eager-tensors"
    host, devices = ({entry["label"]: entry["bytes"] for entry in report[key]} for key in ("ledger", "device_ledger"))
    assert host.get(label, 0) < MB
    assert devices[label] == pytest.approx(64 * MB, rel=RELATIVE_TOLERANCE)
    assert sum(devices.values()) == pytest.approx(64 * MB, rel=RELATIVE_TOLERANCE)


@pytest.mark.requires("tensorflow")
def test_out_of_memory_report_lists_retainers_of_memory_space_that_ran_out(job):
    on_host, on_device = job.results["out_of_memory"], job.results["device_out_of_memory"]
    assert "ResourceExhaustedError" in on_host["ending"]
    assert (on_host["verdict"], on_host["out_of_memory"]["requested_bytes"]) == ("out-of-memory", 2**50)
    assert "host_array" in on_host["largest_holders"][0]["label"]
    assert on_device["out_of_memory"]["memory_space"] == "xla_cpu:0"
    first, second = on_device["largest_holders"][:2]
    assert "embeddings" in first["label"]
    assert (first["bytes"], second["bytes"]) == pytest.approx((100 * MB, 64 * MB), rel=0.01)
    assert "features" in second["label"]
    assert "embeddings" in job.stdout.partition("RESULTS")[0] + job.stderr


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(backend, name, marks=pytest.mark.requires(backend))
        for backend, name in [("jax", "GPU:1"), ("torch", "CUDA:1")]
    ],
)
def test_jax_and_torch_report_gpus_in_use(tmp_path, backend, name):
    job = run_program(tmp_path, "mock_gpus.py", backend)
    assert job.report["devices"] == [{"name": name, "growth_bytes": 0, "current_bytes": 5, "peak_bytes": 7}]
    assert {device.limit for sample in read_trace(job.trace).samples for device in sample.devices} == {90}


@pytest.mark.requires("torch")
def test_allocator_without_statistics_leaves_host_and_pinned_memory_sampled(tmp_path):
    job = run_program(tmp_path, "mock_gpus.py", "torch", "pluggable")
    assert (job.report["devices"], job.report["notes"]) == ([], [])
    assert {(sample.pool, sample.pool_peak) for sample in read_trace(job.trace).samples} == {(3, 4)}


@pytest.mark.requires("tensorflow")
def test_tensors_that_share_a_buffer_have_one_address(job):
    original, reshaped, other = job.results["addresses"]
    assert original == reshaped != other != 0


def test_second_framework_on_a_device_gets_its_own_stable_name():
    names = [claim_device_name("GPU:7", framework) for framework in ("TensorFlow", "JAX") * 2]
    assert names == ["GPU:7", "GPU:7 (JAX)"] * 2
