"""Decodes message bodies as an app's workers do, which may be with a serializer of its own."""

from typing import Any

from kombu import serialization
from kombu.exceptions import SerializerNotInstalled
from kombu.utils import json

from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.formats.pickle_class_blocker import ClassBlocked, classes_blocked
from jobctl.model import Unreadable, Verdict
from jobctl.systems.celery.inflight_records import ACCEPTS, OWN_DECODERS
from jobctl.systems.celery.job_format import JSON, PICKLE

_BLOCKED = Unreadable(Verdict.UNCHECKED, "the app's serializer would unpickle a class")
_NOT_INSTALLED = Unreadable(Verdict.UNCHECKED, "the serializer's library is not installed here")


class Serializers:
    """The content types that an app accepts, and its decoder for each."""

    def __init__(self, conf: Any) -> None:
        self._decoders = dict(serialization.registry._decoders)
        types = serialization.registry.name_to_type
        self._accepted = {types.get(name, name) for name in conf.accept_content or ()}
        self._accepts_all = conf.accept_content is None

    def accepts(self, content_type: str) -> bool:
        """Return whether the app's `accept_content` allows this content type."""
        is_listed = content_type in self._accepted or content_type in serialization.TRUSTED_CONTENT
        return is_listed or self._accepts_all

    def is_own(self, content_type: str) -> bool:
        """Return whether the type has a decoder other than Kombu's for JSON or pickles."""
        usual = {JSON: json.loads, PICKLE: serialization.unpickle}.get(content_type)
        return self._decoders.get(content_type) not in (None, usual)

    def published(self) -> dict[str, list[str] | None]:
        """Return the fields that tell jobctl, in a worker's record, what it can decode."""
        accepted = sorted({*self._accepted, *serialization.TRUSTED_CONTENT})
        return {
            ACCEPTS: None if self._accepts_all else accepted,
            OWN_DECODERS: [each for each in (JSON, PICKLE) if self.is_own(each)],
        }

    def decode(self, content_type: str, data: bytes) -> Any:
        """Run the app's decoder with unpickling of classes blocked. A failure is an Unreadable."""
        try:
            with classes_blocked(), stdout_to_stderr():
                return self._decoders[content_type](data)
        except ClassBlocked:
            return _BLOCKED
        except (SerializerNotInstalled, ImportError):
            return _NOT_INSTALLED
        except Exception as error:
            detail = f"the app's serializer raises {type(error).__name__} on the body"
            return Unreadable(Verdict.UNDECODABLE, detail)
