"""Maps each framework to its adapters, which are imported only once the program has imported the framework."""

import importlib
import platform
import sys
from collections.abc import Callable
from types import ModuleType

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.adapters.step_methods import STEP_METHODS, StepMethodAdapter
from fitprobe.runtime.user_code import get_module_globals
from fitprobe.tracefile.schema import Versions

AdapterFactory = Callable[[EventSink, ModuleType], Adapter]


def _build_lazy_factory(module_name: str, class_name: str) -> AdapterFactory:
    return lambda sink, _: getattr(importlib.import_module(f"fitprobe.adapters.{module_name}"), class_name)(sink)


def _create_keras_adapter(sink: EventSink, keras: ModuleType) -> Adapter:
    from fitprobe.adapters.keras import KerasAdapter

    return KerasAdapter(sink, keras)


ADAPTER_FACTORIES: dict[str, tuple[AdapterFactory, ...]] = {
    "tensorflow": (
        _build_lazy_factory("tf_tensors", "TfTensorAdapter"),
        _build_lazy_factory("tf_functions", "TfFunctionAdapter"),
        _build_lazy_factory("tf_data", "TfDataAdapter"),
        _build_lazy_factory("tf_graphs", "TfGraphAdapter"),
    ),
    "jax": (_build_lazy_factory("jax", "JaxAdapter"),),
    "torch": (_build_lazy_factory("torch", "TorchAdapter"), _build_lazy_factory("torch_steps", "TorchStepAdapter")),
    "torch._dynamo": (_build_lazy_factory("torch_compile", "TorchCompileAdapter"),),
    "keras": (_create_keras_adapter,),
    "tf_keras": (_create_keras_adapter,),
    **dict.fromkeys(STEP_METHODS, (StepMethodAdapter,)),
}


def attach_adapters(sink: EventSink, framework: ModuleType, adapters: list[Adapter]) -> bool:
    """Create the adapters of `framework` and append them to `adapters`. Return whether all were created."""
    factories, created_count = ADAPTER_FACTORIES[framework.__name__], 0
    for create_adapter in factories:
        with sink.guard(f"attaching to {framework.__name__}"):
            adapters.append(create_adapter(sink, framework))
            created_count += 1
    sink.expect_warm_up()
    return created_count == len(factories)


def get_versions() -> Versions:
    packages = [name.partition(".")[0] for name in ADAPTER_FACTORIES]
    modules = {name: sys.modules.get(name) for name in (*packages, "numpy", "fitprobe")}
    versions = {
        name: str(version)
        for name, module in modules.items()
        if (version := get_module_globals(module).get("__version__"))
    }
    return Versions({"python": platform.python_version(), **versions})
