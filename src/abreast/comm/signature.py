"""Unpickle only what a holder of the run's secret wrote: unpickling can run any code."""

from __future__ import annotations

import hmac
from typing import Any

from abreast.comm import codec
from abreast.errors import RankFailed, call_site

_SIGNATURE_BYTES = 32


class Signer:
    """With no secret it signs nothing, which is for a backend that nobody else can write to."""

    def __init__(self, secret: bytes | None) -> None:
        self._secret = secret

    def dumps(self, value: Any) -> bytes:
        if value is None:
            return b""
        payload = codec.encode(value)
        if self._secret is None:
            return payload
        return payload + hmac.digest(self._secret, payload, "sha256")

    def loads(self, payload: bytes | memoryview) -> Any:
        if not payload:
            return None
        if self._secret is not None:
            expected = hmac.digest(self._secret, memoryview(payload)[:-_SIGNATURE_BYTES], "sha256")
            if not hmac.compare_digest(expected, payload[-_SIGNATURE_BYTES:]):
                raise RankFailed(
                    f"a message at {call_site()} was not signed with this run's secret, and was "
                    "not read. Is ABREAST_SECRET the same on every rank?"
                )
        return codec.decode(payload)
