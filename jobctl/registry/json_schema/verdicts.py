"""Gives the verdict on a job whose payload type is a JSON Schema."""

from typing import Any, cast

from jobctl.formats.payload import VERSION_KEY
from jobctl.model import OK, Body, Call, CheckResult, Verdict
from jobctl.registry import call_binding
from jobctl.registry.app_handlers import Handler
from jobctl.registry.contract import SchemaContract, parse_body
from jobctl.registry.exec_decoder import Question, payload_for
from jobctl.registry.failures import OPAQUE, PayloadError
from jobctl.registry.job_decision import Decision
from jobctl.registry.json_schema.validation import JsonSchemaModel


class SchemaCheck:
    """Checks the bodies of one wire name and version. Its methods may raise PayloadError."""

    def __init__(self, contract: SchemaContract, version: int | None, handler: Handler | None):
        self._contract, self._version = contract, version
        self._model = cast(JsonSchemaModel, contract.model_of(version))
        self._signature = handler.signature if handler else None
        self._by_handler = Decision(None, version, handler, has_registry=False)

    def check(self, body: Body) -> CheckResult:
        """Return the verdict of the schema, and then of the handler's parameters if it has any."""
        if self._version is not None:
            self._contract.admit(self._version)  # which outranks any fault of the body
        if body is None:
            return OK
        model, payload = self._model, self._payload(body)
        if self._version is None:
            self._contract.admit(None)
        model.validate(payload)
        if not model.is_exact:
            raise PayloadError("a manifest does not hold all the rules of this payload's schema")
        result = self._by_handler.check(body) if self._signature else OK
        if result.verdict is Verdict.OK and model.find_loss:
            return _lossy(model.find_loss(payload, "")) or result
        return result

    def ask_decoder(self, body: Body) -> CheckResult | Question:
        """Leave it to the decoder whether a body decodes, and say what it loses if it does."""
        if self._version is not None:
            self._contract.admit(self._version)
        data = payload_for(body, has_handler=True)
        if isinstance(data, CheckResult):
            return data
        find_loss = self._model.find_loss_if_lenient
        try:
            loss = find_loss(self._payload(body), "") if find_loss else None
        except PayloadError:
            loss = None  # only the decoder can read it, as when it is encrypted
        return Question(data, _lossy(loss) or OK)

    def _payload(self, body: Any) -> Any:
        """Return the value that the schema describes, without jobctl's version stamp."""
        payload = self._call_payload(body) if isinstance(body, Call) else parse_body(body)
        if type(payload) is dict and VERSION_KEY in payload and not self._model.declares_version:
            payload = payload.copy()
            del payload[VERSION_KEY]
        return payload

    def _call_payload(self, call: Call) -> Any:
        if call.has_opaque:
            raise PayloadError(OPAQUE)
        if not call.args and call.result_at is None:
            return call.kwargs
        bound = call_binding.bind(self._model, call, self._signature)
        if bound is None:
            raise PayloadError("positional arguments need the handler: add the app as a --registry")
        if bound.awaited:
            raise PayloadError("the payload lacks the result of an earlier step")
        return bound.payload


def _lossy(loss: str | None) -> CheckResult | None:
    return CheckResult(Verdict.LOSSY, loss) if loss else None
