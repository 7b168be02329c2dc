"""The routes, and who may use them."""

import asyncio
import hmac
import ipaddress
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .engine import Engine
from .errors import ApiError
from .exchange import Exchange
from .prompts import Prompter
from .schema import ChatRequest, CompletionRequest, parse

MOST_BODY = 32 << 20
BODY_TIMEOUT = 120  # seconds


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def as_json(data: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half a character."""
    return Response(json.dumps(data), status, headers, media_type="application/json")


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.200}: {error.detail}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed: {type(error).__name__}")
    return as_json(error.body(), error.status, {"Retry-After": "5"} if error.status == 503 else None)


async def read_body(request: Request) -> bytes:
    # A web page can send the other types to any address without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the header Content-Type: application/json")
    too_large, body = ApiError(413, f"The body is over the limit of {MOST_BODY >> 20} MiB"), bytearray()
    if int(request.headers.get("content-length", 0)) > MOST_BODY:
        raise too_large
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT} s") from None
    return bytes(body)


class Answer(Response):
    """Runs an exchange's jobs for as long as its client listens."""

    def __init__(self, exchange: Exchange, engine: Engine) -> None:
        super().__init__()
        self.exchange, self.engine = exchange, engine

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.exchange.events.put_nowait(ApiError(499, "The client has left"))

        watcher = asyncio.create_task(watch())
        try:
            self.engine.submit(self.exchange.jobs)
            if self.exchange.request.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(self.exchange.stream(), 200, headers, "text/event-stream").stream_response(send)
            else:
                await as_json(await self.exchange.whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self.engine.cancel(self.exchange.jobs)
            self.exchange.jobs, self.exchange.replies = [], []  # they refer back to it


def build_app(engine: Engine, prompter: Prompter, names: Sequence[str], api_key: str | None) -> FastAPI:
    """The model answers to any of `names`, and gives the first."""
    app, encoders = FastAPI(openapi_url=None), ThreadPoolExecutor(2)
    card: dict[str, Any] = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "kimi-k3"}
    card["max_model_len"] = prompter.context
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key is None:
            if not is_loopback(request.url.hostname):  # a web page's own name can be pointed at 127.0.0.1
                raise ApiError(403, "Without an API key, this server answers only to localhost. Start it with one")
        elif scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
            raise ApiError(
                401, "The API key is wrong or missing. Send Authorization: Bearer KEY", code="invalid_api_key"
            )

    def check_name(name: str | None) -> None:
        if name is not None and name not in names:
            raise ApiError(
                404, f"There is no model {name!r:.80}. This server has {names[0]!r}", "model", "model_not_found"
            )

    async def answer(request: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
        engine.check_room()
        body, loop = await read_body(request), asyncio.get_running_loop()

        def prepare() -> Exchange:
            check_name((parsed := parse(kind, body, prompter.check_roughly)).model)
            engine.check_room()
            return Exchange(parsed, prompter, names[0], loop)

        return Answer(await loop.run_in_executor(encoders, prepare), engine)

    guarded: dict[str, Any] = {"dependencies": [Depends(authorize)]}

    @app.get("/health")
    async def health() -> Response:
        state = {"status": "stopping" if engine.is_stopped else "ok"}
        state |= {"running": len(engine.running), "waiting": len(engine.waiting)}  # type: ignore[dict-item]
        return as_json(state, 503 if engine.is_stopped else 200)

    @app.get("/v1/models", **guarded)
    async def models() -> Response:
        return as_json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", **guarded)
    async def model(name: str) -> Response:
        check_name(name)
        return as_json(card)

    @app.post("/v1/chat/completions", **guarded)
    async def chat(request: Request) -> Response:
        return await answer(request, ChatRequest)

    @app.post("/v1/completions", **guarded)
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionRequest)

    return app
