"""Decides whether a job can run. Guards and verdicts both use this, so that they agree."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import orjson
from pydantic_core import to_json

from jobctl.formats.payload import MAX_BYTES, VERSION_KEY, call_payload
from jobctl.model import OK, Body, Call, CheckResult, Unreadable, Verdict
from jobctl.registry import call_binding
from jobctl.registry.app_handlers import Handler
from jobctl.registry.contract import Contract, as_object, parse_body, too_new
from jobctl.registry.failures import OPAQUE, PayloadError, Undecodable
from jobctl.registry.payload_validation import Model

_SURELY_SMALL = MAX_BYTES // 4  # characters, of up to four bytes each
_TEXT_TYPES = (str, bytes)
_UNNAMED = "its positional arguments cannot be named"


# Of a job that runs: what its handler gets, the result so far, and the payload that was validated.
_Accepted: TypeAlias = tuple[Call, CheckResult, Mapping[str, Any] | None]


class Decision:
    """Upcasts, validates and binds the jobs of one wire name and version.

    For a job that must not run, both public methods raise Undecodable or FutureVersion, whose text
    holds no payload value. An error that is no PayloadError is the application's own, and may be
    temporary.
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
        self._has_fast_path = self._unknown_keys_matter = False
        self._complete_keys = None  # the keywords to which a guard has nothing to add
        if contract and version in contract.versions and contract.model.is_exact:
            self._has_fast_path = call_binding.takes_every_payload(contract.model, signature)
            if signature and not signature.more_keywords:
                keeps_them = contract.model.schema.get("additionalProperties")
                self._unknown_keys_matter = bool(keeps_them) or not signature.is_certain
            if version == contract.version and not (signature and signature.reads_version):
                self._complete_keys = contract.model.schema.get("properties", {}).keys()

    def arguments(self, call: Call) -> Call:
        """Return what a guard passes to the handler, which is `call` itself if nothing changes."""
        if call.kwargs.keys() == self._complete_keys and self._passes_fast_path(call):
            return call
        return self._decide(call)[0]

    def check(self, body: Body) -> CheckResult:
        """Return the verdict on a body, with what the job would lose. It may raise PayloadError."""
        if self._passes_fast_path(body):
            return OK
        if self._contract:
            return self._rule_by_contract(self._contract, body)
        return self._rule_by_signature(body)

    def _rule_by_signature(self, body: Body) -> CheckResult:
        """Return the verdict for a name that has no contract."""
        signature = self._signature
        if body is None:
            self._as_version_1(Call((), {}))
            return OK
        if self._handler and not (signature or self._has_registry):
            return CheckResult(
                Verdict.UNCHECKED, self._handler.hidden
            )  # the body may be any format
        call, check_result, _ = self._decide(_as_call(body))
        return signature.notes(call) if signature and check_result is OK else check_result

    def _rule_by_contract(self, contract: Contract, body: Body) -> CheckResult:
        """Return the verdict for a name that has a contract."""
        signature, model = self._signature, contract.model
        if self._version is not None:
            contract.admit(self._version)  # which outranks any fault of the body
        if body is None:
            return OK
        _, check_result, payload = self._decide(_as_call(body))
        if check_result.verdict is Verdict.UNCHECKED or payload is None:
            return check_result
        if not model.is_exact:
            raise PayloadError("a manifest cannot run this payload's custom validator")
        if signature and signature.extra_keywords:
            payload = {
                key: value
                for key, value in payload.items()
                if key in model.fields or not signature.expects(key)
            }
        loss = model.find_loss and model.find_loss(payload, "")
        return CheckResult(Verdict.LOSSY, loss) if loss else check_result

    def _passes_fast_path(self, body: Any) -> bool:
        """Whether the body is valid keywords that lose nothing, and that the handler takes.

        This settles most jobs cheaply. False means only that the full check is needed.
        """
        contract = self._contract
        if not (contract and self._has_fast_path):
            return False
        is_current = self._version == contract.version
        if type(body) is Call:
            if body.args or body.has_opaque or body.result_at is not None:
                return False
            payload = body.kwargs if is_current else contract.upcast(body.kwargs, self._version)
            return self._is_flawless(contract.model, None, payload)
        if type(body) not in _TEXT_TYPES or len(body) >= _SURELY_SMALL:
            return False
        if is_current:
            return self._is_flawless(contract.model, body, None)
        payload = contract.upcast(parse_body(body), self._version, in_place=True)
        return self._is_flawless(contract.model, None, payload)

    def _is_flawless(self, model: Model, text: bytes | str | None, payload: Any) -> bool:
        """Whether a current payload is valid, and has no key that would be lost or refused.

        Give its JSON `text`, which is parsed only if need be, or else the `payload` itself.
        """
        try:
            model.validator.validate_json(to_json(payload) if text is None else text, strict=True)
            if model.find_loss is None and not self._unknown_keys_matter:
                return True
            if text is not None:
                payload = orjson.loads(text)
            if self._unknown_keys_matter and payload.keys() - model.fields.keys() - {VERSION_KEY}:
                return False
            return not (model.find_loss and model.find_loss(payload, ""))
        except (ValueError, TypeError, KeyError):
            return False

    def _decide(self, call: Call) -> _Accepted:
        """Run the full check on a call."""
        if self._contract:
            return self._decide_by_contract(self._contract, call)
        call = self._as_version_1(call)
        if self._signature:
            return call, self._signature.check(call), None
        hidden = self._handler.hidden if self._handler else None
        return call, CheckResult(Verdict.UNCHECKED, hidden), None

    def _as_version_1(self, call: Call) -> Call:
        """Return the call for a name that has no contract, or raise if its version is above 1.

        A registry takes such a name for version 1, unless the handler reads `_v` itself.
        """
        if not self._has_registry or (self._version == 1 and VERSION_KEY not in call.kwargs):
            return call
        signature = self._signature
        is_read = not call.kwargs or (signature and signature.reads_version)
        if is_read and VERSION_KEY in call_payload(call):
            return call
        if self._version and self._version > 1:
            raise too_new(self._version, 1)
        return call if signature and signature.more_keywords else call_binding.without_version(call)

    def _decide_by_contract(self, contract: Contract, call: Call) -> _Accepted:
        """Bind a call to a payload, upcast and validate that, and make the handler's call of it."""
        signature, model = self._signature, contract.model
        version = contract.admit(self._version)
        if call.has_opaque:
            raise PayloadError(OPAQUE)
        if (bound := call_binding.bind(model, call, signature)) is None:
            if self._handler is None:
                raise PayloadError(
                    "positional arguments need the handler: add the app as a --registry"
                )
            if version != contract.version:
                raise Undecodable(f"version {version} cannot be upcast: {_UNNAMED}")
            return (
                call_binding.without_version(call),
                CheckResult(Verdict.UNCHECKED, _UNNAMED),
                None,
            )
        try:
            payload = contract.upcast(bound.payload, version)
        except Undecodable:
            if bound.awaited:
                raise PayloadError("the upcaster may need the result of an earlier step") from None
            raise
        decoded = model.validate(payload, awaited=bound.awaited)
        given = call_binding.handler_call(
            contract, bound, payload, decoded, signature, self._kept_types
        )
        check_result = signature.check(given, model) if signature else OK
        if version == contract.version and _call_layout(given) == _call_layout(call):
            given = call
        awaited = dict.fromkeys(model.fields.keys() & bound.awaited)
        return given, check_result, payload | awaited


def _as_call(body: Call | bytes | str | Unreadable) -> Call:
    """Return a body as a call, in which the keys of a JSON object are keywords."""
    return body if isinstance(body, Call) else Call((), as_object(parse_body(body)))


def _call_layout(call: Call) -> object:
    """Return a value that is equal for calls with the same argument count and the same keys."""
    return len(call.args), call.kwargs.keys(), call_payload(call).keys()
