"""A child that is forked inside a traced block does not continue the recording."""

from support.jobs import needs_linux, run_program

pytestmark = needs_linux


def test_child_forked_during_first_snapshot_can_import_its_modules(tmp_path):
    assert run_program(tmp_path, "fork_in_block.py", "fork_during_import").results["child_status"] == 0


def test_child_that_exits_block_neither_reports_nor_writes(tmp_path):
    job = run_program(tmp_path, "fork_in_block.py", "exit_block_in_child")
    assert job.stderr.count("INCONCLUSIVE") == 1
    assert b"child 1" not in job.trace.read_bytes()
    assert job.report["complete"]


def test_signal_handler_is_restored_as_soon_as_fork_returns(tmp_path):
    assert run_program(tmp_path, "fork_in_block.py", "check_handler_after_fork").results["is_restored"]
