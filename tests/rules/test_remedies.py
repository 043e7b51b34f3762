"""Applies each remedy, and checks that it removes the leak. Those marked `exhaustive` run in `nox -s remedies`."""

import ast
import re
from importlib.metadata import version

import pytest
from packaging.specifiers import SpecifierSet
from support.jobs import PROGRAMS, run_program

from fitprobe.analysis.known_leaks import load_known_leaks

KNOWN_LEAKS = load_known_leaks()
# The case, the modules that it needs, the cause, and a part of the remedy. A known leak names its own case.
TEMPLATE_CASES = [
    ("store_rows", "numpy", "python-objects", "deque(maxlen="),
    ("fill_large_deque", "numpy", "python-objects", "a maxlen that fits"),
    ("cache_results", "numpy", "python-objects", "lru_cache(maxsize="),
    ("store_exceptions", "numpy", "python-objects", "store its text"),
    ("extend_array", "numpy", "python-objects", "running summary"),
    ("drop_cycles", "numpy", "garbage-cycles", "weakref"),
    ("allocate_natively", "numpy", "native", "Free, close or destroy"),
    ("keep_hdf5_files_open", "h5py", "native", "Close each File"),
    ("store_losses", "torch", "eager-tensors", "loss.item()"),
    ("carry_state", "torch", "eager-tensors", "Store its detach()"),
    ("store_state_dicts", "torch", "stored-weights", "Keep only the copies"),
    ("store_modules", "torch", "stale-models", "score or file name"),
    ("read_shared_strings", "torch", "worker-processes", "in one numpy array"),
    ("vary_jax_shapes", "jax", "retracing", "Pad `values`"),
    ("vary_jax_static_argument", "jax", "retracing", "Take `scale` out"),
    ("scan_jax_closures", "jax", "retracing", "once to `smooth_values`"),
    ("store_jax_parameters", "jax", "stored-weights", "Keep only the copies"),
    ("store_tensors", "tensorflow", "eager-tensors", "Store a Python number"),
    ("store_tapes", "tensorflow", "eager-tensors", "Take the gradient at once"),
    ("store_histories", "tensorflow", "stale-models", "history.history"),
    ("store_weights", "tensorflow", "stored-weights", "save_weights"),
    ("pass_python_numbers", "tensorflow", "retracing", "tf.constant(factor)"),
    ("vary_shapes", "tensorflow", "retracing", "input_signature"),
    ("cache_after_repeat", "tensorflow", "data-pipeline", "before repeat()"),
]
QUICK_CASES = {"store_exceptions", "carry_state", "register_hooks", "store_jax_parameters", "call_py_function"}
FUNCTIONS = {
    node.name: (path, node)
    for path in PROGRAMS.glob("*_remedies.py")
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef)
}


def create_parameters(case, modules, *values):
    marks = [pytest.mark.requires(*modules), *[pytest.mark.exhaustive] * (case not in QUICK_CASES)]
    return pytest.param(case, *values, marks=marks, id=case)


def list_known_leak_parameters():
    for entry in KNOWN_LEAKS.values():
        if entry.reproduction in FUNCTIONS:
            path, node = FUNCTIONS[entry.reproduction]
            imports = re.findall(r"^ +(?:from|import) (\w+)", ast.unparse(node), re.MULTILINE)
            yield create_parameters(
                entry.reproduction, [*imports, path.stem.split("_")[0].replace("python", "os")], entry
            )


def find_removed_leak(directory, case):
    job = run_program(directory, FUNCTIONS[case][0], case)
    fixed, leaking = job.results["fixed"], job.results["leaking"]
    # On some TensorFlow versions, the free pages of a job that creates variables really grow for many rounds.
    assert {finding["cause"] for finding in fixed["findings"] if finding["kind"] == "growth"} <= {"allocator"}
    assert leaking["verdict"] == "leak", leaking["summary"]
    finding = next(finding for finding in leaking["findings"] if finding["cause"] != "allocator")
    assert finding["location"]["line"] in job.expected_lines
    return finding


@pytest.mark.parametrize(
    ("case", "cause", "remedy"),
    [create_parameters(case, [module], *values) for case, module, *values in TEMPLATE_CASES],
)
def test_remedy_removes_leak(tmp_path, case, cause, remedy):
    finding = find_removed_leak(tmp_path, case)
    assert finding["cause"] == cause
    assert remedy in finding["remedy"]


@pytest.mark.parametrize(("case", "entry"), list(list_known_leak_parameters()))
def test_known_leak_is_reproduced_and_its_remedy_removes_it(tmp_path, case, entry):
    if not all(version(name) in SpecifierSet(versions) for name, versions in entry.versions.items()):
        pytest.skip(f"the leak needs {entry.versions}")
    finding = find_removed_leak(tmp_path, case)
    assert finding["remedy"] == entry.remedy
    if entry.library:
        assert (finding["library"]["name"], finding["library"]["is_verified"]) == (entry.library, True)


def test_every_reproduction_exists():
    notebook_tests = (PROGRAMS.parent / "report" / "test_notebook.py").read_text()
    names = {entry.reproduction for entry in KNOWN_LEAKS.values()} - {"", *FUNCTIONS}
    assert [name for name in names if f"def {name}(" not in notebook_tests] == []
