"""Checks jobs against all the registries that were given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.errors import RegistryError
from jobctl.formats.payload import stamped
from jobctl.formats.pickled_objects import MethodCall
from jobctl.model import OK, Body, Call, CheckResult, Job, Schedule, Unreadable, Verdict
from jobctl.registry.app_handlers import NO_HANDLER, App, Handler
from jobctl.registry.code_lookup import CodeLookup, NotFound
from jobctl.registry.dispatch_targets import class_handler, doubt_dispatch, may_dispatch
from jobctl.registry.failures import result_for_error
from jobctl.registry.pickled_calls import PickledCalls

if TYPE_CHECKING:  # these need pydantic, which a command with no registry should not wait for
    from jobctl.registry.contract import Contract
    from jobctl.registry.exec_decoder import Decoder
    from jobctl.registry.signatures import Signature


class _Called(IntEnum):
    """How a job reaches the handler of its name."""

    BY_NAME = auto()
    BY_DISPATCHER = auto()
    ON_CLASS = auto()  # which is pickled in the job
    ON_INSTANCE = auto()


@dataclass(eq=False)
class Checker:
    """Gives each job a verdict. Apps say whether it has a handler, and contracts if it decodes."""

    apps: Sequence[App] = ()
    contracts: "Mapping[str, Contract]" = field(default_factory=dict)  # by name and by alias
    decoder: "Decoder | None" = None
    # What its verdicts do not cover, as sentences for the user: "Handlers were not checked."
    caveats: Sequence[str] = ()
    # Workers are taken to have a guard with a jobctl.Registry, even one with no contract yet.
    is_guarded: bool = False
    # The main name of each alias that a guard routes.
    main_names: Mapping[str, str] = field(default_factory=dict)
    has_schemas: bool = False  # some contracts are JSON Schema files
    has_code: bool = False  # the apps are the application itself, and no record of it

    def __post_init__(self) -> None:
        self._rule_for = lru_cache(4096)(self._make_rule)

    def check(self, jobs: Sequence[Job]) -> list[CheckResult]:
        """Return one result per job, in order. A plain `ok` is `model.OK` itself.

        A bad payload is a result, never an error. RegistryError means that a registry broke.
        """
        check_results: list[Any] = []
        add, rule_for, by_name = check_results.append, self._rule_for, _Called.BY_NAME
        with stdout_to_stderr():
            for job in jobs:
                try:
                    body = job.body
                    called = _how_called(job) if job.via or type(body) is MethodCall else by_name
                    has_opaque = isinstance(body, Call) and body.has_opaque
                    add(rule_for(job.wire_name, job.version, called, has_opaque)(body))
                except RegistryError:
                    raise
                except (Exception, SystemExit) as error:
                    add(result_for_error(error))
        return self.decoder.fill_in(jobs, check_results) if self.decoder else check_results

    def names_of(self, wire_name: str) -> Sequence[str]:
        """Return a main name with its aliases. An alias, or an unknown name, comes back alone."""
        owners: list[Contract | Handler] = [each for app in self.apps for each in app.handlers]
        owners += self.contracts.values()
        aliases = (alias for each in owners if each.name == wire_name for alias in each.aliases)
        return list(dict.fromkeys([wire_name, *aliases]))

    def schedules(self) -> Sequence[Schedule] | None:
        """Return the schedules that the code defines, or None where this registry cannot say."""
        known = [app.schedules for app in self.apps if app.schedules is not None]
        return [schedule for each in known for schedule in each] if known else None

    def has_schedules_of(self, wire_name: str) -> bool:
        """Whether `schedules` has all those that the code defines for this name."""
        return any(app.has_schedules_of(wire_name) for app in self.apps)

    def store_options(self, system: str) -> Mapping[str, Any]:
        """Return what the application's settings say, as keys of that system's settings table."""
        tables = (app.options.get(system, {}) for app in reversed(self.apps))
        return {key: value for table in tables for key, value in table.items()}

    def native(self, system: str) -> Any:
        """Return what that system's app reader has learnt, for the use of its store."""
        learnt = (each for app in self.apps for each in (app.native, app.settings))
        return next((each[system] for each in learnt if system in each), None)

    def close(self) -> None:
        """Stop the decoder, if there is one."""
        if self.decoder:
            self.decoder.close()

    def route(self, name: str) -> Handler | CheckResult | None:
        """Return a name's handler, or the result that says why it has none.

        It returns None where no registry knows the handlers.
        """
        names = dict.fromkeys([name, self.main_names.get(name, name)])
        found = [answer for each in names for answer in self._lookups(each)]
        # A handler in any app beats "cannot say", which beats "no handler".
        return min(
            found,
            key=lambda each: (isinstance(each, CheckResult), each is NO_HANDLER),
            default=None,
        )

    def _lookups(self, name: str) -> list[Handler | CheckResult]:
        """Look a name up in each app.

        If one module holds the name, the other modules count only where they have a handler.
        """
        is_covered = any(app.covers(name) for app in self.apps)
        return [
            answer
            for app in self.apps
            if isinstance(answer := app.find(name), Handler)
            or not (is_covered and app.modules and not app.covers(name))
        ]

    def handler_and_contract(self, name: str) -> "tuple[Handler | None, Contract | None]":
        """Return the handler and the contract of a name. Either may be None."""
        route = self.route(name)
        handler = route if isinstance(route, Handler) else None
        return handler, self.contracts.get(name) or self.contracts.get(
            handler.name if handler else ""
        )

    @cached_property
    def _code(self) -> CodeLookup | None:
        if not self.has_code:
            return None
        return CodeLookup({package for app in self.apps for package in app.own_packages()})

    @cached_property
    def _pickled_calls(self) -> PickledCalls:
        return PickledCalls(self._code)

    def _route_for(self, name: str, called: _Called) -> Handler | CheckResult | None:
        """Return what `route` does, for a job that reaches its handler in this way."""
        route = self.route(name)
        if not isinstance(route, Handler):
            is_inner = called is _Called.BY_DISPATCHER
            return (self._dispatch_target(name) or route) if is_inner else route
        if called is _Called.BY_NAME:
            return route.by_path or route
        if called is _Called.BY_DISPATCHER:
            return route
        if route.name.rpartition(".")[0] != name.rpartition(".")[0]:
            return NO_HANDLER  # no alias changes the class that is pickled in the job
        return _bound(route) if called is _Called.ON_INSTANCE else route

    def _dispatch_target(self, name: str) -> Handler | CheckResult | None:
        """Look up a dispatcher's inner name that is no task, since it need not be one."""
        from jobctl.registry.signatures import Signature

        found = self._code.dotted(name) if self._code else NotFound.MISSING
        if found is NotFound.MISSING:
            return None
        if isinstance(found, type):
            return class_handler(name, found)
        if callable(found) and any(app.covers(name) for app in self.apps):
            return Handler(name, partial(Signature.of, found))
        return CheckResult(
            Verdict.UNCHECKED, "it is no task, so its module has to be a --registry too"
        )

    def _make_rule(
        self, name: str | None, version: int | None, called: _Called, has_opaque: bool
    ) -> Callable[[Body], Any]:
        """Return the function that checks the bodies of one kind of job.

        That function may raise, and returns bytes where it leaves a body to the decoder.
        """
        if name is None:
            return _rule_on_nameless
        route, contract = self._route_for(name, called), self.handler_and_contract(name)[1]
        if called in (_Called.ON_CLASS, _Called.ON_INSTANCE):
            # As in a guard, a contract may be declared under the method's bare name.
            contract = contract or self.contracts.get(name.rpartition(".")[2])
        rule = self._rule_on_route(route, contract, version)
        signature = route.signature if isinstance(route, Handler) else None
        reads_values = bool(contract or self.decoder)
        is_settled = called is _Called.BY_DISPATCHER or (self.decoder and not contract)
        if signature and may_dispatch(signature) and not is_settled:
            rule = partial(doubt_dispatch, rule, name, signature)
        if not has_opaque:
            return rule
        only_binds = not (reads_values or (signature and signature.enforced))
        return partial(self._pickled_calls.check, rule, only_binds=only_binds)

    def _rule_on_route(
        self, route: Handler | CheckResult | None, contract: "Contract | None", version: int | None
    ) -> Callable[[Body], Any]:
        """Return the rule for a name that has this route and this contract."""
        from jobctl.registry.exec_decoder import payload_for

        handler = route if isinstance(route, Handler) else None
        if route is NO_HANDLER:
            no_handler = self._no_handler(contract)
            return lambda _: no_handler
        if contract is None and route is None and self.has_schemas:
            return lambda _: NO_HANDLER  # the files list the names, even beside a decoder
        if contract is None and self.decoder and not isinstance(route, CheckResult):
            return partial(payload_for, has_handler=handler is not None)
        if contract is None and handler is None:
            return lambda _: route or NO_HANDLER
        check = self._payload_rule(contract, version, handler)
        if isinstance(route, CheckResult):  # the payload can be judged, but not whether it routes
            return lambda body: route if (check_result := check(body)) is OK else check_result
        return partial(_leave_unreadable_to_decoder, check) if self.decoder else check

    def _no_handler(self, contract: "Contract | None") -> CheckResult:
        """Return the result on a name that no app routes, which may be a contract's alias."""
        if contract and self.handler_and_contract(contract.name)[0]:
            detail = f"it is an alias of '{contract.name}', but the app has no guard that knows it"
            return CheckResult(Verdict.NO_HANDLER, detail)
        return NO_HANDLER

    def _payload_rule(
        self, contract: "Contract | None", version: int | None, handler: Handler | None
    ) -> Callable[[Body], Any]:
        """Return the function that checks a body against a contract, a handler or both."""
        from jobctl.registry.contract import SchemaContract
        from jobctl.registry.job_decision import Decision

        if isinstance(contract, SchemaContract):
            from jobctl.registry.json_schema.verdicts import SchemaCheck

            schema_check = SchemaCheck(contract, version, handler)
            return schema_check.ask_decoder if self.decoder else schema_check.check
        check = Decision(contract, version, handler, has_registry=self.is_guarded).check
        if contract and handler and handler.is_bare and handler.signature:
            return partial(_rule_for_unguarded, check, handler.signature, version)
        return check


def _how_called(job: Job) -> _Called:
    """Return how a job that has a dispatcher or calls a method reaches its handler."""
    if job.via or not isinstance(job.body, MethodCall):
        return _Called.BY_DISPATCHER
    return _Called.ON_INSTANCE if job.body.owner.is_instance else _Called.ON_CLASS


def _bound(handler: Handler) -> Handler:
    """Return a method's handler as an instance calls it. A manifest shows only its `self`."""
    if handler.on_instance:
        return handler.on_instance
    signature = handler.signature
    if signature and "self" in signature.positional[:1]:
        return replace(handler, read_signature=signature.without_first)
    return handler


def _rule_on_nameless(body: Body) -> CheckResult:
    if isinstance(body, Unreadable):
        return CheckResult(body.verdict, body.detail)
    return CheckResult(Verdict.UNDECODABLE, "the job has no readable wire name")


def _rule_for_unguarded(
    check: Callable[[Body], CheckResult], signature: "Signature", version: int | None, body: Body
) -> CheckResult:
    """Apply `check`, and also bind the stored arguments as they are, since no guard adapts them."""
    check_result = check(body)
    if not isinstance(body, Call):
        return check_result
    # An edit is judged before its payload is stamped.
    bound = signature.check(stamped(body, version) if version and version > 1 else body)
    return bound if bound.verdict is Verdict.UNCHECKED else check_result


def _leave_unreadable_to_decoder(
    check: Callable[[Body], CheckResult], body: Body
) -> CheckResult | bytes:
    """Return the raw bytes of a body that jobctl cannot read, and apply `check` to any other."""
    return body.raw if isinstance(body, Unreadable) and body.raw is not None else check(body)
