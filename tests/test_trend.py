"""The trend estimator, and the changes to a series that must not turn growth into no growth or the reverse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fitprobe.trend import TrendStatus, estimate_trend

MIN_GROWTH = 16
NOT_GROWING = (TrendStatus.FLAT, TrendStatus.BOUNDED)

run_quickly = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@st.composite
def generate_series(draw):
    """Return the steps, the sizes, and whether they leak: at least 8 increases of 40 to 400 in all."""
    step_count = draw(st.integers(40, 200))
    steps = np.arange(step_count + 1.0)
    if not draw(st.booleans()):
        return steps, np.zeros_like(steps), False
    onset = draw(st.integers(0, step_count // 2))
    increases = np.maximum(0, (steps - onset) // draw(st.integers(1, (step_count - onset) // 8)))
    return steps, increases / increases[-1] * draw(st.integers(40, 400)), True


def assert_not_reversed(steps, sizes, is_leak):
    status = estimate_trend(steps, sizes, MIN_GROWTH).status
    assert status not in NOT_GROWING if is_leak else status is not TrendStatus.GROWING


@run_quickly
@given(generate_series(), st.integers(0, 10**12))
def test_constant_changes_nothing(series, constant):
    steps, sizes, is_leak = series
    trend = estimate_trend(steps, np.round(sizes) + constant, MIN_GROWTH)
    assert trend == estimate_trend(steps, np.round(sizes), MIN_GROWTH)
    assert trend.status is (TrendStatus.GROWING if is_leak else TrendStatus.FLAT)
    assert trend.growth == pytest.approx(sizes[-1], rel=0.25)


@run_quickly
@given(generate_series(), st.floats(0.02, 0.6), st.integers(1, 2000))
def test_cache_that_fills_and_stops_reverses_nothing(series, filled_fraction, cache_size):
    steps, sizes, is_leak = series
    assert_not_reversed(steps, sizes + cache_size * np.minimum(steps / steps[-1] / filled_fraction, 1), is_leak)


@run_quickly
@given(generate_series(), st.integers(2, 8), st.integers(1, 500), st.integers(0, 7))
def test_sawtooth_reverses_nothing(series, period, amplitude, offset):
    steps, sizes, is_leak = series
    assert_not_reversed(steps, sizes + amplitude * ((steps + offset) % period) / period, is_leak)


@run_quickly
@given(generate_series(), st.sets(st.integers(0, 40), max_size=8), st.integers(1, 1000))
def test_temporaries_reverse_nothing(series, indexes, size):
    steps, sizes, is_leak = series
    assert_not_reversed(steps, sizes + size * np.isin(steps, list(indexes)), is_leak)


@run_quickly
@given(generate_series(), st.floats(0, 1), st.integers(-1000, 1000))
def test_step_change_reverses_nothing(series, position, size):
    steps, sizes, is_leak = series
    assert_not_reversed(steps, sizes + size * (steps >= position * steps[-1]), is_leak)


@run_quickly
@given(generate_series(), st.integers(5, 12), st.floats(0, 1))
def test_release_between_regular_temporaries_reverses_nothing(series, period, position):
    steps, sizes, is_leak = series
    assert_not_reversed(steps, sizes + 40 * (steps % period == 0) - 1000 * (steps >= position * steps[-1]), is_leak)


@run_quickly
@given(generate_series(), st.integers(0, 2**32), st.integers(1, 10))
def test_noise_reverses_nothing(series, seed, amplitude):
    steps, sizes, is_leak = series
    assert_not_reversed(steps, sizes + np.random.default_rng(seed).uniform(0, amplitude, len(steps)), is_leak)


@run_quickly
@given(generate_series(), st.floats(1e-3, 1e3), st.integers(0, 2**32))
def test_scaling_steps_and_dropping_points_reverses_nothing(series, scale, seed):
    steps, sizes, is_leak = series
    is_kept = np.random.default_rng(seed).random(len(steps)) < 0.5
    is_kept[[0, -1]] = True
    assert_not_reversed(scale * steps[is_kept], sizes[is_kept], is_leak)


def test_steady_growth_has_its_slope_and_onset():
    steps = np.arange(101)
    trend = estimate_trend(steps, 2 * np.maximum(0, steps - 40), MIN_GROWTH)
    assert (trend.growth, trend.slope, trend.onset) == pytest.approx((120, 2, 40), abs=1)
    assert trend.slope_interval[0] <= 2 <= trend.slope_interval[1]


@pytest.mark.parametrize(
    ("sizes", "expected_status"),
    [
        ([0, 50], TrendStatus.UNDETERMINED),
        ([0] * 20 + [160, 320], TrendStatus.UNDETERMINED),
        ([0] * 20 + [160, 160, 160], TrendStatus.BOUNDED),
        ([*range(0, 100, 10), *range(0, 100, 10)], TrendStatus.UNDETERMINED),
        ([*range(0, 100, 10)] * 4, TrendStatus.BOUNDED),
        ([*range(10)], TrendStatus.FLAT),
        ([step**2 for step in range(20)], TrendStatus.GROWING),
    ],
)
def test_status_of_typical_series(sizes, expected_status):
    assert estimate_trend(range(len(sizes)), sizes, MIN_GROWTH).status is expected_status


def test_repeated_step_hides_no_growth():
    assert estimate_trend([*range(40), 39], range(0, 82, 2), MIN_GROWTH).status is TrendStatus.GROWING


def test_ramp_between_two_plateaus_has_stopped():
    sizes = [0] * 37 + [7 * step for step in range(1, 32)] + [217] * 11
    assert estimate_trend(range(len(sizes)), sizes, 16).status is not TrendStatus.GROWING


def test_small_releases_do_not_hide_steep_growth():
    sizes = 5.0 * np.arange(43)
    sizes[10:] -= 15
    sizes[-1] -= 11
    steps = np.append(0.05 * np.arange(42), 2.3)
    trend = estimate_trend(steps, sizes, 16)
    assert (trend.status, trend.growth) == (TrendStatus.GROWING, pytest.approx(190, rel=0.25))


def test_one_temporary_between_two_step_changes_is_no_third_increase():
    sizes = [82] * 4 + [98] * 4 + [114] + [98] * 4 + [114]
    assert estimate_trend(range(len(sizes)), sizes, MIN_GROWTH).status is not TrendStatus.GROWING
