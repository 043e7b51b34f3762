"""Tests with the `fitprobe` marker, most of which are expected to fail. test_pytest_plugin.py runs them by name."""

import numpy as np
import pytest

import fitprobe


def train_rounds(round_count, should_leak):
    kept = []
    for _ in range(round_count):
        kept.append(np.ones(5_000_000, "uint8"))  # the line to change
        if not should_leak:
            kept.clear()
        fitprobe.mark("round")


@pytest.mark.fitprobe("1MB/round", path="healthy.bin")
def test_healthy():
    train_rounds(10, should_leak=False)


@pytest.mark.fitprobe("1MB/round")
def test_leaking():
    train_rounds(10, should_leak=True)


@pytest.mark.fitprobe(fail_over="500MB")
def test_leaking_within_limit():
    train_rounds(10, should_leak=True)


@pytest.mark.fitprobe("1MB/round")
def test_one_round():
    train_rounds(1, should_leak=False)


@pytest.mark.fitprobe("1MB/round")
def test_raising():
    raise KeyError("original failure")


@pytest.mark.fitprobe("1MB/round", path="out_of_memory.bin")
def test_out_of_memory():
    batches = [np.ones(50_000_000, "uint8")]
    raise MemoryError(len(batches))


@pytest.mark.fitprobe("plenty")
def test_invalid_limit():
    pass


@pytest.mark.fitprobe
def test_missing_limit():
    pass
