"""The import direction between fitprobe's components, and the modules that each entry point loads."""

import ast
import gc
import subprocess
import sys
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

import fitprobe
from fitprobe.recording import active_recorder

PACKAGE_DIRECTORY = Path(fitprobe.__file__).parent
FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "jax", "torch"}

# A component is a top-level module or package. Recording and analysis share only the foundation.
FOUNDATION = {"units", "tracefile"}
RECORDING_DEPENDENCIES = {"runtime", "collectors", "heap", "attribution", "tracers", "adapters"}
ALLOWED_IMPORTS = {
    "units": set(),
    "trend": set(),
    "tracefile": {"units"},
    "runtime": FOUNDATION,
    "collectors": FOUNDATION | {"runtime"},
    "heap": FOUNDATION | {"runtime"},
    "attribution": FOUNDATION | {"runtime"},
    "tracers": FOUNDATION | {"runtime", "collectors", "heap"},
    "adapters": FOUNDATION | {"runtime", "collectors", "heap", "attribution", "tracers"},
    "recording": FOUNDATION | RECORDING_DEPENDENCIES,
    "analysis": FOUNDATION | {"trend"},
    "rules": FOUNDATION | {"analysis", "trend"},
    "diagnosis": FOUNDATION | {"analysis", "rules", "trend"},
    "report": FOUNDATION | {"analysis"},
    "session": FOUNDATION | {"recording", "runtime", "diagnosis", "analysis", "report"},
    "estimation": FOUNDATION | {"adapters", "analysis", "collectors", "heap"},
    "referrers": FOUNDATION | {"heap", "runtime", "report"},
    "launcher": FOUNDATION | {"runtime", "collectors"},
    "commands": FOUNDATION | {"launcher", "diagnosis", "analysis", "report", "runtime"},
    "cli": FOUNDATION | {"commands"},
    "__main__": {"cli"},
    "pytest_plugin": FOUNDATION | {"session", "analysis", "report"},
    "keras_callback": {"session"},
    "__init__": {"keras_callback", "session", "referrers", "estimation"},
}
# Modules that import nothing of fitprobe, and that one further component may therefore import without a cycle.
LEAF_IMPORTS = {"tracefile": {"runtime.descriptors"}, "report": {"runtime.messages", "runtime.path_redaction"}}
# The part of the launcher that runs inside the traced process, and may import `session`.
IN_PROCESS_LAUNCHER_MODULES = ("launcher.bootstrap.", "launcher.job_startup.", "launcher.attachment.")
RECORDER_OWNERS = {"session", "recording.active_recorder"}

SOURCE_FILES = {
    ".".join(file.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts): file
    for file in PACKAGE_DIRECTORY.rglob("*.py")
}


def get_component(module):
    return module.partition(".")[0]


def iterate_imports(module):
    """Yield the dotted name of everything that `module` imports, including inside functions."""
    for node in ast.walk(ast.parse(SOURCE_FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_internal_imports(module):
    """Return the imports from components, without the package prefix. Public names such as `trace` are omitted."""
    names = [name.removeprefix("fitprobe.") for name in iterate_imports(module) if name.startswith("fitprobe.")]
    return [name for name in names if get_component(name) in ALLOWED_IMPORTS]


def is_import_allowed(module, name):
    component = get_component(module)
    allowed = ALLOWED_IMPORTS[component] | LEAF_IMPORTS.get(component, set()) | {component}
    if f"{module}.".startswith(IN_PROCESS_LAUNCHER_MODULES):
        allowed.add("session")
    return f"{name}.".startswith(tuple(f"{prefix}." for prefix in allowed))


def get_loaded_modules(statement, directory):
    command = [sys.executable, "-c", f"{statement}\nimport sys\nprint('\\nloaded', *sys.modules)"]
    output = subprocess.check_output(command, cwd=directory, text=True, timeout=120)
    return set(output.rpartition("\nloaded")[2].split())


def is_reachable(target, start, ignored):
    """Return whether attributes, containers and closures lead from `start` to `target`, without globals."""
    visited, pending = {id(ignored): ignored}, [start]
    while pending:
        obj = pending.pop()
        if id(obj) not in visited and not issubclass(type(obj), type | ModuleType):
            visited[id(obj)] = obj
            pending += [obj.__closure__, obj.__defaults__] if type(obj) is FunctionType else gc.get_referents(obj)
    return id(target) in visited


def test_import_table_lists_every_component():
    assert set(map(get_component, SOURCE_FILES)) == set(ALLOWED_IMPORTS)


@pytest.mark.parametrize("component", ALLOWED_IMPORTS)
def test_component_imports_only_allowed_components(component):
    modules = [module for module in SOURCE_FILES if get_component(module) == component]
    imports = [(module, name) for module in modules for name in list_internal_imports(module)]
    assert [(module, name) for module, name in imports if not is_import_allowed(module, name)] == []


@pytest.mark.parametrize("module", sorted(set().union(*LEAF_IMPORTS.values())))
def test_leaf_module_imports_nothing_of_fitprobe(module):
    assert list_internal_imports(module) == []


def test_only_adapters_import_a_framework():
    importers = {module for module in SOURCE_FILES if FRAMEWORKS & set(map(get_component, iterate_imports(module)))}
    assert set(map(get_component, importers)) == {"adapters"}


def test_only_its_owners_import_the_recorder():
    def find_importers(target):
        return {
            module
            for module in SOURCE_FILES
            if any(f"{name}.".startswith(f"{target}.") for name in list_internal_imports(module))
        }

    assert find_importers("recording.recorder") == RECORDER_OWNERS
    assert find_importers("recording.active_recorder") == {"session"}


def test_recording_components_do_not_reference_their_callers(tmp_path):
    with fitprobe.trace(path=tmp_path / "trace.bin", snapshot_every=1, print_report=False) as session:
        recorder = active_recorder.state.recorder
        dispatcher = recorder.dispatcher
        with dispatcher.lock:
            # The session observes snapshots through a callback, and the adapters emit events through the sink.
            assert is_reachable(dispatcher, recorder.sink, ignored=session)
            assert not is_reachable(recorder, recorder.sink, ignored=session)
            callees = [recorder.sampler, dispatcher._controller, dispatcher._hook_policy, dispatcher._snapshot_policy]
            assert all(callees)
            assert not is_reachable(dispatcher, callees, ignored=recorder.sink)


def test_importing_fitprobe_loads_no_other_module(tmp_path):
    new_modules = get_loaded_modules("import fitprobe", tmp_path) - get_loaded_modules("", tmp_path)
    assert new_modules <= {"fitprobe", "__future__"}


def test_starting_a_recording_loads_neither_numpy_nor_scipy(tmp_path):
    modules = get_loaded_modules("import fitprobe\nfitprobe.trace().__enter__()", tmp_path)
    assert "fitprobe.recording.recorder" in modules
    assert not modules & {"numpy", "scipy"}


def test_report_on_tensorflow_trace_loads_no_framework_and_no_recording_code(tmp_path):
    trace = Path(__file__).parent / "traces" / "v1.bin"
    modules = get_loaded_modules(
        f"from fitprobe.cli import main\nassert main(['report', {str(trace)!r}]) == 0", tmp_path
    )
    recording_packages = {f"fitprobe.{name}" for name in ("heap", "attribution", "tracers", "adapters", "recording")}
    assert not modules & {*FRAMEWORKS, "memray", "scipy", *recording_packages}
