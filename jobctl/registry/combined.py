"""Verdicts from all the registries given: apps say what routes, and contracts what decodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeAlias

import orjson
from pydantic_core import PydanticSerializationError, to_json

from jobctl.errors import RegistryError
from jobctl.formats.payload import MAX_BYTES, TOO_LARGE, VERSION_KEY, call_payload
from jobctl.model import OK, Body, Call, Entry, Ruling, Schedule, Unreadable, Verdict
from jobctl.registry import calls
from jobctl.registry.app import NO_HANDLER, App, Handler
from jobctl.registry.contract import Contract, parsed
from jobctl.registry.decoder import Decoder, question
from jobctl.registry.failures import PayloadError, Undecodable, ruling_on
from jobctl.registry.importing import stdout_to_stderr
from jobctl.registry.schemas import json_type
from jobctl.registry.signatures import Signature, positional_arguments

# Judges the bodies of one wire name and version. It may raise, and bytes are for the decoder.
Plan: TypeAlias = Callable[[Any], Any]

_OPAQUE = "payload holds an object that only the application can rebuild"
_INEXACT = Ruling(Verdict.UNCHECKED, "a manifest cannot run this payload's custom validator")
_SURELY_SMALL = MAX_BYTES // 4  # characters, of up to four bytes each


@dataclass(eq=False)
class Combined:
    """The Judge."""

    apps: Sequence[App] = ()
    contracts: Mapping[str, Contract] = field(default_factory=dict)  # by name and by alias
    decoder: Decoder | None = None
    caveats: Sequence[str] = ()
    # Workers are taken to have a guard with a jobctl.Registry, even one with no contract yet.
    is_guarded: bool = False

    def __post_init__(self) -> None:
        self._plan = lru_cache(4096)(self._make_plan)

    def rule(self, entries: Sequence[Entry]) -> list[Ruling]:
        rulings: list[Any] = []
        add, plan = rulings.append, self._plan
        with stdout_to_stderr():
            for _, name, version, _, body in entries:
                try:
                    add(plan(name, version)(body))
                except RegistryError:
                    raise
                except (Exception, SystemExit) as error:
                    add(ruling_on(error))
        if self.decoder:
            asked = {
                index: question(entry[0], entry[1] or "", entry[2], payload)
                for index, (entry, payload) in enumerate(zip(entries, rulings, strict=True))
                if isinstance(payload, bytes)
            }
            answers = self.decoder.ask(list(asked.values())) if asked else []
            for index, answer in zip(asked, answers, strict=True):
                rulings[index] = answer
        return rulings

    def names_of(self, wire_name: str) -> Sequence[str]:
        owners: list[Contract | Handler] = [each for app in self.apps for each in app.handlers]
        owners += self.contracts.values()
        aliases = (alias for each in owners if each.name == wire_name for alias in each.aliases)
        return list(dict.fromkeys([wire_name, *aliases]))

    def schedules(self) -> Sequence[Schedule] | None:
        known = [app.schedules for app in self.apps if app.schedules is not None]
        return [schedule for each in known for schedule in each] if known else None

    def store_options(self, system: str) -> Mapping[str, Any]:
        tables = (app.options.get(system, {}) for app in reversed(self.apps))
        return {key: value for table in tables for key, value in table.items()}

    def close(self) -> None:
        if self.decoder:
            self.decoder.close()

    def route(self, name: str) -> Handler | Ruling | None:
        """None where no registry knows the handlers."""
        found = [app.find(name) for app in self.apps]
        # A handler in any app beats "cannot say", which beats "no handler".
        return min(
            found, key=lambda each: (isinstance(each, Ruling), each is NO_HANDLER), default=None
        )

    def parts(self, name: str) -> tuple[Handler | None, Contract | None]:
        route = self.route(name)
        handler = route if isinstance(route, Handler) else None
        return handler, self.contracts.get(name) or self.contracts.get(
            handler.name if handler else ""
        )

    def _make_plan(self, name: str | None, version: int | None) -> Plan:
        if name is None:
            return _nameless
        route = self.route(name)
        if isinstance(route, Ruling) and route.verdict is Verdict.NO_HANDLER:
            return lambda _: route
        handler, contract = self.parts(name)
        signature = handler.signature if handler else None
        if contract:
            plan = _by_contract(contract, version, signature)
            if isinstance(route, Ruling):
                return lambda body: route if (ruling := plan(body)) is OK else ruling
            return partial(_or_decoder, plan) if self.decoder else plan
        if isinstance(route, Ruling):
            return lambda _: route
        if self.decoder:
            return partial(_for_decoder, handler)
        if handler is None:
            return lambda _: NO_HANDLER
        if self.is_guarded:
            return partial(_without_contract, handler, version)
        return partial(_by_handler, handler)


def _nameless(body: Body) -> Ruling:
    if isinstance(body, Unreadable):
        return Ruling(body.verdict, body.detail)
    return Ruling(Verdict.UNDECODABLE, "the job has no readable wire name")


def _keywords(body: bytes | str | Unreadable) -> dict[str, Any]:
    payload = parsed(body)
    if not isinstance(payload, dict):
        raise Undecodable(f"payload should be object, found {json_type(type(payload))}")
    return payload


def _by_handler(handler: Handler, body: Body) -> Ruling:
    if body is None:
        return OK
    if (signature := handler.signature) is None:
        return Ruling(Verdict.UNCHECKED, handler.hidden)
    if not isinstance(body, Call):
        return signature.rule((), _keywords(body))
    if body.has_opaque:
        signature.check(body)
        raise PayloadError(_OPAQUE)
    return signature.rule(positional_arguments(body), body.kwargs)


def _without_contract(handler: Handler, version: int | None, body: Body) -> Ruling:
    if body is None:
        calls.without_contract(Call((), {}), version, handler.signature)
        return OK
    call = body if isinstance(body, Call) else Call((), _keywords(body))
    if version != 1 or VERSION_KEY in call.kwargs:
        call = calls.without_contract(call, version, handler.signature)
    return _by_handler(handler, call)


def _by_contract(contract: Contract, version: int | None, signature: Signature | None) -> Plan:
    thorough = partial(_thoroughly, contract, version, signature)
    model = contract.model
    if version is None or version not in contract.versions or not model.is_exact:
        return thorough
    if (signature and signature.enforced) or not _always_binds(contract, signature):
        return thorough
    validate, find_loss, loads = model.validator.validate_json, model.find_loss, orjson.loads

    def quickly(body: Any) -> Ruling:
        """Settles the common case in one pass, and leaves every doubt to `thorough`."""
        kind = type(body)
        try:
            if (kind is str or kind is bytes) and len(body) < _SURELY_SMALL:
                validate(body, strict=True)
                if not (find_loss and find_loss(loads(body), "")):
                    return OK
            elif kind is Call and not (body.args or body.has_opaque) and body.result_at is None:
                validate(to_json(body.kwargs), strict=True)
                if not (find_loss and find_loss(body.kwargs, "")):
                    return OK
        except (ValueError, TypeError, KeyError):
            pass
        return thorough(body)

    def upcasting(body: Any) -> Ruling:
        """Keywords need no binding, and freshly parsed JSON no copy."""
        if isinstance(body, (str, bytes)):
            payload = _keywords(body)
            payload.pop(VERSION_KEY, None)
            payload = contract.run_upcasters(payload, version)
        elif type(body) is Call and not (body.args or body.has_opaque) and body.result_at is None:
            payload = contract.upcast(dict(body.kwargs), version)
        else:
            return thorough(body)
        try:
            validate(to_json(payload), strict=True)
        except (ValueError, TypeError, KeyError):
            model.validate(payload)
        loss = find_loss and find_loss(payload, "")
        return Ruling(Verdict.LOSSY, loss) if loss else OK

    return quickly if version == contract.version else upcasting


def _always_binds(contract: Contract, signature: Signature | None) -> bool:
    """Whether the handler takes every valid payload as keywords."""
    if signature is None:
        return True
    schema, keys = contract.model.schema, contract.model.fields.keys()
    takes_all = keys <= signature.keywords and not schema.get("additionalProperties")
    always_given = signature.keywords.intersection(schema.get("required", ()))
    return (signature.more_keywords or takes_all) and signature.required <= always_given


def _thoroughly(
    contract: Contract, version: int | None, signature: Signature | None, body: Body
) -> Ruling:
    if version is not None:
        contract.admit(version)
    if body is None:
        return OK
    if not isinstance(body, Call):
        bound = calls.Bound(_keywords(body))
    elif body.has_opaque:
        raise PayloadError(_OPAQUE)
    else:
        bound = calls.bind(contract, body, version, signature)
    model = contract.model
    try:
        payload = contract.upcast(bound.payload, version)
    except Undecodable:
        if bound.awaited and version is not None:
            raise PayloadError("the upcaster may need the result of an earlier step") from None
        raise
    decoded = model.validate(payload, awaited=bound.awaited)
    loss = None
    if signature:
        given = calls.handler_call(contract, bound, payload, decoded, signature)
        signature.check(given)
        if signature.enforced:
            loss = signature.enforce(given.args, given.kwargs, model.retired)
    if not model.is_exact:
        return _INEXACT
    if bound.awaited:
        payload = {**payload, **dict.fromkeys(model.fields.keys() & bound.awaited)}
    loss = (model.find_loss and model.find_loss(payload, "")) or loss
    return Ruling(Verdict.LOSSY, loss) if loss else OK


def _or_decoder(plan: Plan, body: Body) -> Any:
    return body.raw if isinstance(body, Unreadable) and body.raw is not None else plan(body)


def _for_decoder(handler: Handler | None, body: Body) -> Ruling | bytes:
    if body is None:
        return OK if handler else Ruling(Verdict.UNCHECKED, "no payload to give to the decoder")
    if isinstance(body, Unreadable):
        return Ruling(body.verdict, body.detail) if body.raw is None else body.raw
    if isinstance(body, Call):
        if body.has_opaque:
            raise PayloadError(_OPAQUE)
        if body.result_at is not None:
            raise PayloadError("the payload lacks the result of an earlier step")
        payload = call_payload(body)
        if body.args and payload is body.kwargs:
            payload = {"args": body.args, "kwargs": body.kwargs}
        try:
            body = to_json(payload)
        except PydanticSerializationError:
            raise PayloadError("payload holds binary data, and has no JSON form") from None
    data = body.encode(errors="surrogatepass") if isinstance(body, str) else bytes(body)
    return Ruling(TOO_LARGE.verdict, TOO_LARGE.detail) if len(data) > MAX_BYTES else data
