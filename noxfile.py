"""One session per tested stack: `nox -l` lists them, and `nox -s oldest` runs one."""

import nox

nox.options.default_venv_backend = "uv|virtualenv"

STACK_TESTS = [
    "tests/adapters/test_backend_causes.py",
    "tests/adapters/test_devices.py",
    "tests/adapters/test_private_names.py",
    "tests/adapters/test_without_keras.py",
    "tests/collectors/test_platforms.py",
    "tests/heap",
    "--ignore=tests/heap/test_snapshot_safety.py",
]
NUMPY = "numpy<2.6"  # TensorFlow 2.22 accepts numpy 2.6 at install time and then fails to import with it
REMEDY_STACKS = {
    "tensorflow": ["tensorflow", "keras", "keras-tuner", "talos", NUMPY],
    "torch": ["torch", "jax", "h5py", "lightning", "transformers", "accelerate", "optuna"],
    "servers": ["gunicorn", "waitress", "flask"],
}
# uv writes no bytecode and neither do the tests' jobs, so each of them would compile these modules anew.
COMPILE_IMPORTS = "import {}, memray, scipy.sparse.csgraph, rich.console"


def list_installed_versions(session):
    code = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
    return set((session.run("python", "-c", code, silent=True, log=False) or "").split())


def run_stack_tests(session, *stack, backend="tensorflow", keras="keras"):
    """Install `stack`, verify that installing fitprobe replaces none of its packages, and run `STACK_TESTS`."""
    session.install(*stack)
    original_versions = list_installed_versions(session)
    session.install("-e", ".")
    if replaced := original_versions - list_installed_versions(session):
        session.error(f"installing fitprobe replaced {', '.join(sorted(replaced))}")
    session.install("pytest", "pytest-xdist", "hypothesis")

    session.env["KERAS_BACKEND"] = backend
    session.env["TF_USE_LEGACY_KERAS"] = "1" if keras == "tf_keras" else None
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.run("python", "-c", COMPILE_IMPORTS.format(f"{backend}, {keras}"), silent=True)
    session.run("pytest", f"--require={backend}", "--require=keras", *(session.posargs or STACK_TESTS))


@nox.session(python="3.11")
def oldest(session):
    """TensorFlow 2.15, Keras 2 and numpy 1."""
    run_stack_tests(session, "tensorflow==2.15.*")


@nox.session(python="3.11")
def oldest_pytest(session):
    """The plugin under pytest 6.2 and pluggy 0.13. pytest loads it in every project that has fitprobe installed."""
    session.install("-e", ".", "pytest==6.2.*", "pluggy==0.13.*")
    session.run("pytest", "-o", "addopts=", "tests/test_pytest_plugin.py")


@nox.session(python="3.15")
def newest_python(session):
    """The whole suite with PyTorch and JAX. TensorFlow and h5py, which Keras needs, have no build for this Python."""
    session.install("-e", ".[test]", "torch", "jax")
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.run("python", "-c", COMPILE_IMPORTS.format("torch, jax, matplotlib.pyplot, pandas"), silent=True)
    session.run("pytest", "-n", "2", "--require=torch", "--require=jax", *session.posargs)


@nox.session(python="3.14")
@nox.parametrize("stack", [nox.param(packages, id=name) for name, packages in REMEDY_STACKS.items()])
def remedies(session, stack):
    """The tests marked `exhaustive`: every remedy, known leak and recipe whose libraries are in `stack`."""
    session.install("-e", ".[test]", *stack)
    session.run("pytest", "-m", "exhaustive", *session.posargs)


@nox.session(python="3.11")
@nox.parametrize(("tensorflow", "keras"), [("2.15.1", "3.0.2"), ("2.16.1", "3.3.3")])
def old_remedies(session, tensorflow, keras):
    """The known leaks that later versions have fixed."""
    session.install("-e", ".[test]", f"tensorflow=={tensorflow}")
    session.install(f"keras=={keras}")  # TensorFlow 2.15 requires Keras 2, and runs with Keras 3
    session.run("pytest", "-m", "exhaustive", "tests/rules/test_remedies.py", "-k", "known_leak", *session.posargs)


@nox.session(python="3.11")
def first_keras_3(session):
    """TensorFlow 2.16, Keras 3.0 and numpy 1."""
    run_stack_tests(session, "tensorflow==2.16.*", "keras==3.0.*")


@nox.session(python=["3.12", "3.13", "3.14"])
def newest(session):
    """The newest TensorFlow and Keras."""
    run_stack_tests(session, "tensorflow", "keras", NUMPY)


@nox.session(python="3.11")
def legacy_keras(session):
    """The newest TensorFlow that tf_keras supports, through TF_USE_LEGACY_KERAS."""
    run_stack_tests(session, "tensorflow", "tf_keras", NUMPY, keras="tf_keras")


@nox.session(python="3.14")
def tensorflow_cpu(session):
    """The newest tensorflow-cpu."""
    run_stack_tests(session, "tensorflow-cpu", "keras", NUMPY)


@nox.session(python="3.14")
def jax(session):
    """Keras on JAX, with no TensorFlow."""
    run_stack_tests(session, "keras", "jax", backend="jax")


@nox.session(python="3.14")
def torch(session):
    """Keras on PyTorch, with no TensorFlow."""
    run_stack_tests(session, "keras", "torch", backend="torch")
