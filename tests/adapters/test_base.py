"""Method patches of an adapter."""

from fitprobe.adapters.base import Adapter


def test_patch_of_inherited_method_preserves_override_in_another_base():
    class Layer:
        def call(self):
            return "layer"

    class Model(Layer):
        pass

    class Mixin(Layer):
        def call(self):
            return "mixin"

    class MixedModel(Model, Mixin):
        pass

    adapter = Adapter(None)
    adapter.patch_method(Model, "call", lambda method, self: f"patched {method(self)}")
    assert (Model().call(), MixedModel().call()) == ("patched layer", "patched mixin")
    adapter.remove()
    assert "call" not in vars(Model)
