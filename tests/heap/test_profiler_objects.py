"""The profiler's own objects are never a retainer."""

from support.jobs import run_program


def test_profiler_state_is_omitted_and_does_not_hide_library_state(tmp_path):
    assert run_program(tmp_path, "profiler_state.py").results == ["json"]
