"""Turns a function into a command.

The function takes flags of its own, and whichever it needs of `session`, `printer` and `selection`.
As `filters` it gets that selection with its patterns as typed, and no store is opened for it.
It returns the exit code. Its docstring is the help that follows the summary.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, get_args

import typer
from typer.core import TyperCommand

from jobctl.backends.dotnet_connection_string import equivalent_url
from jobctl.cli import options
from jobctl.cli.error_report import as_jobctl_error
from jobctl.cli.error_report import report_failure as report_failure
from jobctl.cli.printer import Printer
from jobctl.common.name_patterns import is_pattern
from jobctl.common.option_values import choices
from jobctl.common.program import program, started_as
from jobctl.common.times import moment
from jobctl.config.session import Session
from jobctl.errors import JobctlError, UsageError
from jobctl.formats import payload_paths
from jobctl.model import UNFINISHED, Selection, State
from jobctl.operations.filters import with_patterns

FailureReporter = Callable[[JobctlError, Printer], int]

_TAKE_ALL_PROFILES = ("status", "check")
_SHARED = {
    group.__doc__: inspect.signature(group).parameters
    for group in (options.filters, options.settings)
}


def build_command(name: str, summary: str, function: Callable[..., int]) -> TyperCommand:
    """Return the command for a function. `function.on_failure`, if set, reports its errors."""
    fail: FailureReporter = getattr(function, "on_failure", lambda error, _: report_failure(error))
    own = dict(inspect.signature(function).parameters)
    wanted = [key for key in ("session", "printer", "selection", "filters") if own.pop(key, None)]
    selects = "selection" in wanted or "filters" in wanted
    shared = [*(_SHARED["Filters"].values() if selects else ()), *_SHARED["Settings"].values()]
    if name in _TAKE_ALL_PROFILES:
        shared += inspect.signature(options.all_profiles).parameters.values()

    def call(context: typer.Context, **flags: Any) -> None:
        spellings = {
            each.name: each.opts[0] if each.param_type_name == "option" else None
            for each in command.params
            if each.name
        }
        session = Session(flags)
        printer = Printer(session, flags, name, spellings, context.obj)
        try:
            with started_as(printer.program_with_profile), session:
                filters = _selection(flags) if selects else Selection()
                _check_states(name, function, filters)
                run = partial(_call, function, filters)
                if flags.get("all_profiles"):
                    from jobctl.cli import all_profiles

                    code = all_profiles.run(printer, run, filters)
                else:
                    code = run(printer)
                sys.stdout.flush()
        except BrokenPipeError:
            code = 141
        except typer.Abort:
            raise
        except Exception as error:
            code = fail(as_jobctl_error(error), printer)
        raise typer.Exit(code)

    required = {key for key, each in own.items() if each.default is each.empty}
    parameters = [
        each.replace(
            kind=each.KEYWORD_ONLY, default=None if each.name in required else each.default
        )
        for each in (inspect.signature(call).parameters["context"], *own.values(), *shared)
    ]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(
        name,
        cls=_Command,
        help=f"{summary}\n\n{inspect.getdoc(function)}",
        context_settings={"help_option_names": list(options.HELP)},
    )(call)
    command = typer.main.get_command(app)
    assert isinstance(command, _Command)
    command.fail, command.required = fail, required
    texts = (str, options.Text, options.Texts)
    command.texts = {each.name for each in parameters[1:] if get_args(each.annotation)[0] in texts}
    command.meanings = {each.name: get_args(each.annotation)[1].help for each in parameters[1:]}
    command.sections = {
        key: title for title, group in _SHARED.items() for key in group if key not in own
    }
    return command


def _call(function: Callable[..., int], filters: Selection, printer: Printer) -> int:
    """Call a command's function with the arguments that it asks for."""
    session, wanted = printer.session, inspect.signature(function).parameters
    given = {**printer.flags, "session": session, "printer": printer}
    given["selection"] = given["filters"] = filters
    if "selection" in wanted and any(map(is_pattern, filters.names)):
        given["selection"] = with_patterns(session.store, session.code, filters)
    return function(**{key: given[key] for key in wanted})


def reads_finished(function: Callable[..., int]) -> Callable[..., int]:
    """Mark a command as one that takes `--state finished`. Every other command refuses it."""
    function.reads_finished = True  # type: ignore[attr-defined]
    return function


def _check_states(name: str, function: Callable[..., int], selection: Selection) -> None:
    """Raise UsageError for `--state finished`, unless the command is marked as taking it."""
    if State.FINISHED in selection.states and not hasattr(function, "reads_finished"):
        raise UsageError(
            f"{name} does not take finished jobs. Only status, list, decode and export do, "
            f"such as: {program()} list --state finished"
        )


def _converted(parameter: Any, is_text: bool, ctx: Any, value: Any) -> Any:
    """Convert a parameter's value, and bypass typer where the value needs no conversion.

    typer loads pydantic to convert any value, even None, which adds a fifth to start-up.
    """
    if value is None and (parameter.multiple or parameter.nargs == -1):
        return ()  # typer 0.15 takes its length
    is_plain = is_text and isinstance(value, str | list) and "".join(value).isprintable()
    asks_for_help = parameter.callback and value
    if not asks_for_help and (is_plain or value is None or isinstance(value, bool)):
        return value
    return type(parameter).process_value(parameter, ctx, value)


class _Command(TyperCommand):
    """A command that formats its own help and usage errors.

    typer 0.15 cannot do that on a newer click.
    """

    fail: FailureReporter
    required: set[str]
    meanings: dict[str, str]
    sections: dict[str, str | None]
    texts: set[str]  # the parameters that need no conversion

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)
        for each in parameters:
            each.process_value = partial(_converted, each, each.name in self.texts)
        return parameters

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, args)
            if ctx.resilient_parsing:
                return rest
            for each in self.params:
                if each.name in self.required and ctx.params[each.name] in (None, ()):
                    ctx.fail(f"Missing argument '{_spelling(each)}'")
            return rest
        except Exception as error:
            # Releases of typer share this method of their usage errors, but no base class.
            if not hasattr(error, "format_message"):
                raise
            message = f"{error.format_message().rstrip('.')}. See: {ctx.command_path} --help"
            wrong = UsageError(message.replace("?.", "?"))
            raise typer.Exit(self.fail(wrong, Printer(Session(ctx.params), ctx.params))) from None

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *map(_spelling, arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        rows: dict[str | None, list[tuple[str, str]]] = {}
        parameter: Any
        for parameter in self.get_params(ctx):
            is_argument = parameter.param_type_name == "argument"
            title = "Arguments" if is_argument else self.sections.get(parameter.name, "Options")
            meaning = self.meanings.get(parameter.name) or parameter.help
            rows.setdefault(title, []).append((_spelling(parameter), meaning))
        for title in ("Arguments", "Options", *_SHARED):
            if title in rows:
                with formatter.section(title):
                    formatter.write_dl(rows[title])


def _spelling(parameter: Any) -> str:
    """Return a parameter as the help shows it, such as `-o, --output FILE`."""
    if parameter.param_type_name == "argument":
        return str(parameter.metavar)
    return f"{', '.join(sorted(parameter.opts, key=len))} {parameter.metavar or ''}".strip()


def wire_name(text: str) -> str:
    """Return a typed wire name, or raise UsageError if it is empty or a URL."""
    if "://" in text or equivalent_url(text):
        raise UsageError(
            "An argument looks like a URL, not a wire name. Give the store with --url."
        )
    if not text.strip():
        raise UsageError("A wire name is empty. Is a shell variable unset?")
    return text


def _ids(typed: options.Texts) -> frozenset[str]:
    """Return the ids of --id. For `-`, read them from standard input."""
    ids = {each.strip() for each in typed or ()}
    if "-" in ids:
        lines = sys.stdin.read().removeprefix("\ufeff").splitlines()
        ids = (ids - {"-"}) | {line.strip() for line in lines if line.strip()}
        if not ids:
            # With no ids, the filter would be open and take every job.
            raise UsageError("--id -: standard input held no ids.")
    return frozenset(ids)


def _error_text(typed: options.Text) -> str | None:
    """Return the text of --error, or raise UsageError if it is empty and would match every job."""
    if typed is not None and not typed.strip():
        raise UsageError("--error is empty. Is a shell variable unset?")
    return typed and typed.strip("\ufeff\r\n")


def _period(flags: Mapping[str, Any]) -> tuple[datetime | None, datetime | None]:
    """Parse --since and --until, and refuse a period that no job could fall in."""
    since, until = (
        None if flags[key] is None else moment(flags[key], f"--{key}") for key in ("since", "until")
    )
    if since and until and since > until:
        raise UsageError("--since is later than --until, so no job could match. Swap them.")
    if since and since == until:
        raise UsageError(
            "--since and --until are the same instant. A date stands for the start of its day, "
            "so for one whole day give --until the next."
        )
    return since, until


def _selection(flags: Mapping[str, Any]) -> Selection:
    """Parse the filter flags."""
    ids = _ids(flags["ids"])
    since, until = _period(flags)
    return Selection(
        names=frozenset(map(wire_name, flags["names"] or ())),
        versions=frozenset(flags["versions"] or ()),
        queues=frozenset(flags["queues"] or ()),
        states=choices(flags["states"], list(State), "--state") or UNFINISHED,
        ids=ids,
        causes=frozenset(cause.strip().lower() for cause in flags["causes"] or ()),
        error=_error_text(flags["error"]),
        since=since,
        until=until,
        stalled=flags["stalled"],
        where=tuple(payload_paths.assignment(each, "--where") for each in flags["where"] or ()),
        states_named=bool(flags["states"]),
    )
