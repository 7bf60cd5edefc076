"""Runs pytest as if nothing were installed but what `make test-gpu` says that it needs."""

import re
import sys
from importlib import metadata

NEEDS = ["torch", "numpy", "triton", "safetensors", "pytest"]


def with_requirements(names):
    found = set()
    while names:
        if (name := _normal(names.pop())) not in found:
            found.add(name)
            for distribution in metadata.distributions(name=name):
                required = (r for r in distribution.requires or [] if "extra" not in r)
                names += (re.match(r"[\w.-]+", requirement)[0] for requirement in required)
    return found


def _normal(name):
    return name.lower().replace("_", "-")


if __name__ == "__main__":
    allowed = with_requirements([*NEEDS, "setuptools"]) | {"warmturn"}
    for module, owners in metadata.packages_distributions().items():
        if not allowed.intersection(map(_normal, owners)) and module not in sys.stdlib_module_names:
            sys.modules[module] = None
    assert sys.modules["google"] is sys.modules["huggingface_hub"] is None

    import pytest

    sys.exit(pytest.main(sys.argv[1:]))
