"""typer loads pydantic to convert any value, even none, which adds a fifth to start-up."""

from collections.abc import Collection
from functools import partial
from typing import Any


class LazyConversion:
    """Mixed into a command, it has typer convert only the values that need it."""

    text_parameters: Collection[str] = ()

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for each in parameters:
            each.process_value = partial(_process, each, each.name in self.text_parameters)
        return parameters


def _process(parameter: Any, is_text: bool, ctx: Any, value: Any) -> Any:
    if value is None and not parameter.required:
        return None
    if is_text and value and "".join(value).isprintable():
        return value if isinstance(value, str) else list(value)
    return type(parameter).process_value(parameter, ctx, value)
