"""Another commit's fd_attention, in the same process as this one's."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_NAME = "fd_attention"


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}


@functools.cache
def load(checkout: Path) -> ModuleType:
    """Its modules bind one another's names as they are imported, so they work on outside sys.modules."""
    spec = importlib.util.spec_from_file_location(_NAME, checkout.absolute() / _NAME / "__init__.py")
    assert spec and spec.loader
    present = _take_modules()
    try:
        sys.modules[_NAME] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    finally:
        _take_modules()
        sys.modules.update(present)
    return package
