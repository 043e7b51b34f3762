"""The environment through which a new Python process is told to trace itself."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BOOTSTRAP_DIRECTORY = Path(__file__).with_name("bootstrap")


def build_environment(
    variables: Mapping[str, str], request: dict[str, Any], *, uses_site: bool = True
) -> dict[str, str]:
    python_path = variables.get("PYTHONPATH")
    environment = {**variables, "FITPROBE_RUN": json.dumps(request | {"python_path": python_path})}
    if uses_site:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOTSTRAP_DIRECTORY), python_path]))
    return environment
