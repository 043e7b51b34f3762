import ast
import re

import pytest
from jupyter_client.manager import start_new_kernel
from support.jobs import PROGRAMS
from support.synthetic import read_documented_blocks

CELLS = dict(re.findall(r"^# %% (\w+)\n(.*?)(?=^# %%|\Z)", (PROGRAMS / "notebook_cells.py").read_text(), re.M | re.S))


class Notebook:
    def __init__(self, client):
        self._client = client

    def run_cell(self, cell, *, should_fail=False):
        """Execute `cell` and return the contents of its output messages."""
        outputs = []
        reply = self._client.execute_interactive(cell, output_hook=outputs.append, timeout=200, stop_on_error=False)
        assert (reply["content"]["status"] == "error") == should_fail, reply["content"]
        self.execution_count = reply["content"]["execution_count"]
        return [output["content"] for output in outputs]

    def evaluate_expression(self, expression):
        printed = "".join(output.get("text", "") for output in self.run_cell(f"print(repr({expression}))"))
        return ast.literal_eval(printed)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    directory = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(directory / "ipython"))
        manager, client = start_new_kernel(cwd=str(directory))
    notebook = Notebook(client)
    notebook.run_cell(CELLS["imports"])
    yield notebook
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_report_is_cell_output_with_variable_and_line(notebook):
    outputs = notebook.run_cell(read_documented_blocks("notebooks.md", "python")[0])
    cell_number = notebook.execution_count
    [display_data] = [output["data"] for output in outputs if "data" in output]
    assert "<svg" in display_data["text/html"] and "<code>frames[*]</code>" in display_data["text/html"]
    assert '<figure class="retainer-graph">' not in display_data["text/html"]
    assert f"In[{cell_number}]:7" in display_data["text/plain"] and "frames.append(" in display_data["text/plain"]
    assert not any("LEAK" in output.get("text", "") for output in outputs)


def test_output_history_is_retainer_and_its_remedy_releases_it(notebook):
    _, enter_cell, exit_cell = read_documented_blocks("notebooks.md", "python")
    notebook.run_cell(enter_cell)
    for _ in range(10):
        notebook.run_cell(CELLS["mark_and_output_array"])
    notebook.run_cell(exit_cell)
    assert notebook.evaluate_expression('session.report["findings"][0]["retainer"]').startswith("Out[")
    remedy = notebook.evaluate_expression('session.report["findings"][0]["remedy"]')
    notebook.run_cell("output_references = [weakref.ref(value) for value in Out.values()]")
    for command in ("%reset -f out", "get_ipython().user_ns_hidden.clear()"):
        assert command in remedy
        notebook.run_cell(command)
    assert notebook.evaluate_expression("{reference() is None for reference in output_references}") == {True}


def test_why_reports_output_history(notebook):
    notebook.run_cell(CELLS["output_named_array"])
    notebook.run_cell("del displayed")
    assert "Out[" in notebook.evaluate_expression("str(fitprobe.why(displayed_reference()))")


def test_stored_traceback_is_retainer_and_its_remedy_releases_it(notebook):
    notebook.run_cell(CELLS["raise_with_local_array"], should_fail=True)
    paths_text = notebook.evaluate_expression("str(fitprobe.why(batch_references[0]()))")
    assert "traceback" in paths_text and "batch" in paths_text.replace("batch_references", "")
    notebook.run_cell("1/0", should_fail=True)
    notebook.run_cell("import gc; gc.collect();")
    assert notebook.evaluate_expression("batch_references[0]() is None")
