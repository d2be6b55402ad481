import pkgutil
from importlib import import_module


def all_harnesses():
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [harness for module in modules for harness in getattr(module, "HARNESSES", ())]
