"""Find, explain and requeue the background jobs that a deploy stranded."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobctl.registry.handler_decorators import decodes, extra_keywords, passes_arguments
    from jobctl.registry.registry import FutureVersion, NoHandler, Registry, Undecodable
else:

    def __getattr__(name):
        # The registry needs pydantic, which `jobctl --help` should not wait for.
        if name not in __all__:
            raise AttributeError(f"module 'jobctl' has no attribute '{name}'")
        from jobctl.registry import registry

        return getattr(registry, name)


__all__ = [
    "FutureVersion",
    "NoHandler",
    "Registry",
    "Undecodable",
    "decodes",
    "extra_keywords",
    "passes_arguments",
]
