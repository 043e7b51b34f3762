"""`fitprobe.why(obj)`"""

import functools
import gc
import weakref

import pytest
from support.heaps import allocate_array

import fitprobe

registry = {}


class Trial:
    pass


@pytest.fixture(autouse=True)
def isolated_heap():
    gc.disable()
    yield
    gc.enable()
    registry.clear()


def test_why_lists_each_distinct_path_with_user_paths_first(monkeypatch):
    def select_best():
        best = Trial()
        best.weights = allocate_array()
        registry["saved"] = [best.weights] * 3
        monkeypatch.setattr(functools, "injected", [best.weights], raising=False)
        return fitprobe.why(best.weights)

    result = select_best()
    assert set(result.paths[:2]) == {"select_best() local best.weights", f"{__name__}.registry['saved'][*]"}
    assert result.paths[2:] == ["functools.injected[*]"]
    assert str(result).startswith("This ndarray is held by\n  ")
    dot = result.dot()
    assert dot.startswith("digraph") and all(label in dot for label in ("best: Trial", ".injected: list", "ndarray"))


def test_why_limits_the_number_of_paths():
    registry["owner"], shared = Trial(), Trial()
    vars(registry["owner"]).update({name: [shared] for name in ("a", "b", "c", "d", "e", "f", "g", "h")})
    assert len(fitprobe.why(shared).paths) == 5


def test_why_ignores_weak_references_and_keeps_nothing_alive():
    def query_trial():
        trial = Trial()
        registry["reference"] = weakref.ref(trial)
        return fitprobe.why(trial)

    assert query_trial().paths == ["query_trial() local trial"]
    assert registry["reference"]() is None


def test_why_reaches_base_array_through_its_view():
    registry["head"] = allocate_array()[:1]
    result = fitprobe.why(registry["head"].base)
    assert result.paths == [f"{__name__}.registry['head'].base"]


def test_why_finds_no_path_to_a_temporary_argument():
    result = fitprobe.why(Trial())
    assert result.paths == [] and "No Python name" in str(result)


def test_why_reports_garbage_without_collecting_it():
    trial = Trial()
    trial.parent = trial
    reference = weakref.ref(trial)
    del trial
    result = fitprobe.why(reference())
    assert "garbage" in str(result) and "Trial.parent -> Trial" in str(result)
    assert reference() is not None


class Checkpoint:
    pass


def test_class_stands_for_its_live_instances():
    saved, best = [Checkpoint() for _ in range(3)], {"model": Checkpoint()}
    text = str(fitprobe.why(Checkpoint))
    assert text.startswith(f"{len(saved) + len(best)} x Checkpoint are held by")
    assert "local saved[*]" in text and "local best['model']" in text
