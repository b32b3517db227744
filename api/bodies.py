"""Limits on a request. Parsed JSON takes many times its bytes, and a validator's complaints more still."""

import json
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import Message
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
MAX_VALUES = 1_500_000
MAX_MEMBERS = 1000  # of one object


class LimitedRequest(Request):
    """Its refusals are HTTPExceptions, since FastAPI turns any other that reading a body raises into a 400."""

    def __init__(self, request: Request, declared_bytes: int, max_bytes: int) -> None:
        received_bytes = 0

        def check(size_bytes: int) -> None:
            if size_bytes > max_bytes:
                raise HTTPException(413, f"the body is over the limit of {max_bytes >> 20} MiB")

        async def receive() -> Message:
            nonlocal received_bytes
            message = await request.receive()
            received_bytes += len(message.get("body", b""))
            check(received_bytes)
            return message

        check(declared_bytes)
        super().__init__(request.scope, receive)

    async def json(self) -> Any:
        return parse_json(await self.body())


def parse_json(body: bytes) -> Any:
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise HTTPException(413, f"the body is over the limit of {MAX_VALUES:,} values")
    return json.loads(body, object_hook=_narrow)


def _narrow(members: dict[str, Any]) -> dict[str, Any]:
    if len(members) > MAX_MEMBERS:
        raise HTTPException(413, f"the body has an object over the limit of {MAX_MEMBERS:,} members")
    return members


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn's fast parser would hold a request line and headers of any length, before any token is checked."""

    _head_bytes = 0  # since the last part of a request that was passed on

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
