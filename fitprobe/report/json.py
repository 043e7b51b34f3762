"""The JSON renderer: a result's fields, unchanged."""

import json

import msgspec


def render_json(result: msgspec.Struct) -> str:
    # Unlike msgspec, the standard encoder writes ASCII, which any stream accepts and no terminal interprets.
    return json.dumps(msgspec.to_builtins(result), indent=2) + "\n"
