"""The one decision on a job: a guard acts on it, and a verdict reports it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import orjson
from pydantic_core import to_json

from jobctl.formats.payload import MAX_BYTES, VERSION_KEY, call_payload
from jobctl.model import OK, Body, Call, Ruling, Verdict
from jobctl.registry import calls
from jobctl.registry.app import Handler
from jobctl.registry.contract import Contract, as_object, parsed, too_new
from jobctl.registry.failures import OPAQUE, PayloadError, Undecodable

_SURELY_SMALL = MAX_BYTES // 4  # characters, of up to four bytes each
_UNNAMED = "its positional arguments cannot be named"


# Of a job that runs: what its handler gets, the ruling so far, and the payload that was validated.
_Accepted: TypeAlias = tuple[Call, Ruling, Mapping[str, Any] | None]


class Decision:
    """What becomes of the jobs of one wire name and version.

    For a job that must not run, both methods raise Undecodable or FutureVersion, whose text holds
    no payload value. An error that is no PayloadError is the application's own, and may pass.
    """

    def __init__(
        self,
        contract: Contract | None,
        version: int | None,
        handler: Handler | None,  # None where a registry describes only payloads
        *,
        has_registry: bool,
        kept_types: tuple[type, ...] = (),
    ) -> None:
        self._contract, self._version, self._handler = contract, version, handler
        self._has_registry, self._kept_types = has_registry, kept_types
        self._signature = signature = handler.signature if handler else None
        self._can_be_plain = self._minds_other_keys = False
        self._handed_as_stored = None  # the keywords to which a guard has nothing to add
        if contract and version in contract.versions and contract.model.is_exact:
            self._can_be_plain = calls.takes_the_fields(contract.model, signature)
            if signature and not signature.more_keywords:
                keeps_them = contract.model.schema.get("additionalProperties")
                self._minds_other_keys = bool(keeps_them) or not signature.is_certain
            if version == contract.version and not (signature and signature.reads_version):
                self._handed_as_stored = contract.model.schema.get("properties", {}).keys()

    def arguments(self, call: Call) -> Call:
        """What a guard hands to the handler: `call` itself, where nothing changes."""
        if call.kwargs.keys() == self._handed_as_stored and self._is_plain(call):
            return call
        return self._decide(call)[0]

    def rule(self, body: Body) -> Ruling:
        """The verdict, which also says what the job would lose. It may raise any PayloadError."""
        if self._is_plain(body):
            return OK
        contract, signature = self._contract, self._signature
        if contract and self._version is not None:
            contract.admit(self._version)  # which outranks any fault of the body
        if body is None:
            if not contract:
                self._as_version_1(Call((), {}))
            return OK
        if self._handler and not (contract or signature or self._has_registry):
            return Ruling(Verdict.UNCHECKED, self._handler.hidden)  # the body may be any format
        stored = body if isinstance(body, Call) else Call((), as_object(parsed(body)))
        call, ruling, payload = self._decide(stored)
        if not contract:
            return signature.notes(call) if signature and ruling is OK else ruling
        if ruling.verdict is Verdict.UNCHECKED or payload is None:
            return ruling
        if not contract.model.is_exact:
            raise PayloadError("a manifest cannot run this payload's custom validator")
        if signature and signature.extra_keywords:
            fields, expects = contract.model.fields, signature.expects
            payload = {k: v for k, v in payload.items() if k in fields or not expects(k)}
        loss = contract.model.find_loss and contract.model.find_loss(payload, "")
        return Ruling(Verdict.LOSSY, loss) if loss else ruling

    def _is_plain(self, body: Any) -> bool:
        """The one quick exit: valid keywords that lose nothing, and that the handler takes."""
        contract = self._contract
        if not (contract and self._can_be_plain):
            return False
        kind, is_current, payload = type(body), self._version == contract.version, None
        if kind is Call and not (body.args or body.has_opaque) and body.result_at is None:
            payload = body.kwargs if is_current else contract.upcast(body.kwargs, self._version)
        elif (kind is not str and kind is not bytes) or len(body) >= _SURELY_SMALL:
            return False
        elif not is_current:
            payload = contract.upcast(parsed(body), self._version, in_place=True)
        model = contract.model
        try:
            model.validator.validate_json(
                body if payload is None else to_json(payload), strict=True
            )
            if model.find_loss is None and not self._minds_other_keys:
                return True
            payload = orjson.loads(body) if payload is None else payload
            if self._minds_other_keys and payload.keys() - model.fields.keys() - {VERSION_KEY}:
                return False
            return not (model.find_loss and model.find_loss(payload, ""))
        except (ValueError, TypeError, KeyError):
            return False

    def _decide(self, call: Call) -> _Accepted:
        if self._contract:
            return self._by_contract(self._contract, call)
        call = self._as_version_1(call)
        if self._signature:
            return call, self._signature.rule(call), None
        hidden = self._handler.hidden if self._handler else None
        return call, Ruling(Verdict.UNCHECKED, hidden), None

    def _as_version_1(self, call: Call) -> Call:
        """A registry takes a name that it lacks for version 1, unless the handler reads `_v`."""
        if not self._has_registry or (self._version == 1 and VERSION_KEY not in call.kwargs):
            return call
        signature = self._signature
        is_read = not call.kwargs or (signature and signature.reads_version)
        if is_read and VERSION_KEY in call_payload(call):
            return call
        if self._version and self._version > 1:
            raise too_new(self._version, 1)
        return call if signature and signature.more_keywords else calls.without_stamp(call)

    def _by_contract(self, contract: Contract, call: Call) -> _Accepted:
        signature, model = self._signature, contract.model
        version = contract.admit(self._version)
        if call.has_opaque:
            raise PayloadError(OPAQUE)
        if (bound := calls.bind(model, call, signature)) is None:
            if self._handler is None:
                raise PayloadError(
                    "positional arguments need the handler: add the app as a --registry"
                )
            if version != contract.version:
                raise Undecodable(f"version {version} cannot be upcast: {_UNNAMED}")
            return calls.without_stamp(call), Ruling(Verdict.UNCHECKED, _UNNAMED), None
        try:
            payload = contract.upcast(bound.payload, version)
        except Undecodable:
            if bound.awaited:
                raise PayloadError("the upcaster may need the result of an earlier step") from None
            raise
        decoded = model.validate(payload, awaited=bound.awaited)
        given = calls.handler_call(contract, bound, payload, decoded, signature, self._kept_types)
        ruling = signature.rule(given, model) if signature else OK
        if version == contract.version and _keys(given) == _keys(call):
            given = call
        awaited = dict.fromkeys(model.fields.keys() & bound.awaited)
        return given, ruling, payload | awaited


def _keys(call: Call) -> object:
    return len(call.args), call.kwargs.keys(), call_payload(call).keys()
