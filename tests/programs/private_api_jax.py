"""Checks each private JAX name that the adapters use."""

import jax
from jax._src import array, monitoring, xla_bridge
from private_api_checks import find_frame_locals, print_results

compilations = []


def on_event(event, duration_secs, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        compilations.append((details, dict(find_frame_locals("cache_miss"))))


def scale_values(values, factor):
    return values * factor


ones = jax.numpy.ones(3)
monitoring.register_event_duration_secs_listener(on_event)
jax.jit(scale_values, static_argnums=1)(ones, 2)
event_details, call_locals = compilations[-1]
print_results(
    lambda: type(ones) is array.ArrayImpl,
    lambda: xla_bridge.backends_are_initialized(),
    lambda: on_event in monitoring._event_duration_secs_listeners,
    lambda: isinstance(monitoring._scalar_listeners, list),
    lambda: event_details["fun_name"] == "jit(scale_values)",
    lambda: call_locals["fun"] is scale_values and call_locals["args"][1] == 2 and call_locals["kwargs"] == {},
    lambda: call_locals["p"].arg_names == ("values",) and call_locals["p"].in_avals[0].shape == (3,),
    lambda: (call_locals["jit_info"].static_argnums, call_locals["jit_info"].static_argnames) == ((1,), ("factor",)),
    lambda: list(call_locals["jit_info"].fun_signature.parameters) == ["values", "factor"],
)
