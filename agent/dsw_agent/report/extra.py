"""The packages of the `report` extra. A plain install lacks them, so this imports none."""

import importlib.util

_PACKAGES = ("jinja2", "numpy", "pyarrow", "scipy")


def missing_packages() -> list[str]:
    return [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
