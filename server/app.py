"""The HTTP routes, and the checks on who may use them."""

import asyncio
import hmac
import ipaddress
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .completion import Completion
from .engine import Engine
from .errors import ApiError
from .prompts import RequestEncoder
from .schema import ApiRequest, ChatRequest, CompletionRequest, parse_request

MAX_BODY_BYTES = 32 << 20
BODY_TIMEOUT_SECONDS = 120
ENCODING_THREADS = 2
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def is_loopback(host: str | None) -> bool:
    """Tell whether a name or an address can only mean this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_access(request: Request, api_key: str | None) -> None:
    """Raise unless the request has the API key or, if the server has none, is addressed to a loopback name."""
    if api_key is None:
        # Listening on loopback is not enough, because a web page can point its own name at 127.0.0.1.
        if not is_loopback(request.url.hostname):
            raise ApiError(403, "Without an API key, this server answers only to localhost. Start it with one")
        return
    scheme, _, given_key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given_key.strip().encode("latin-1"), api_key.encode()):
        raise ApiError(401, "The API key is wrong or missing. Send Authorization: Bearer KEY", code="invalid_api_key")


def json_response(data: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a response in ASCII JSON, since an error may quote a lone surrogate, which UTF-8 cannot encode."""
    return Response(json.dumps(data), status, headers, media_type="application/json")


async def error_response(request: Request, error: Exception) -> Response:
    """Turn any exception into a response in OpenAI's error format."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.200}: {error.detail}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed: {type(error).__name__}")
    headers = {"Retry-After": "5"} if error.status == 503 else None
    return json_response(error.body(), error.status, headers)


async def read_body(request: Request) -> bytes:
    """Read a JSON body, within the limits on its size and on the time that it takes to arrive."""
    # A web page can send the other content types to any address, with no preflight request.
    content_type, _, _ = request.headers.get("content-type", "").partition(";")
    if content_type.strip().lower() != "application/json":
        raise ApiError(415, "Send the header Content-Type: application/json")

    check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_body_size(len(body))
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s") from None
    return bytes(body)


def check_body_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


class CompletionResponse(Response):
    """A response that runs a completion's jobs for as long as its client stays connected."""

    def __init__(self, completion: Completion, engine: Engine) -> None:
        super().__init__()
        self.completion = completion
        self.engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        completion = self.completion
        watcher = asyncio.create_task(self.watch_for_disconnect(receive))
        try:
            self.engine.submit(completion.jobs)
            if completion.request.stream:
                stream = StreamingResponse(completion.stream(), headers=STREAM_HEADERS, media_type="text/event-stream")
                await stream.stream_response(send)
            else:
                response = json_response(await completion.whole_body())
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self.engine.cancel(completion.jobs)
            completion.close()

    async def watch_for_disconnect(self, receive: Receive) -> None:
        """End the completion with an error when its client leaves."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self.completion.events.put_nowait(ApiError(499, "The client has left"))


def build_app(engine: Engine, encoder: RequestEncoder, names: Sequence[str], api_key: str | None) -> FastAPI:
    """Build the application. A request may call the model by any of `names`, and responses use the first."""
    app = FastAPI(openapi_url=None)
    for error_class in (ApiError, HTTPException, Exception):
        app.add_exception_handler(error_class, error_response)
    encoding_pool = ThreadPoolExecutor(ENCODING_THREADS)
    model_name = names[0]
    model_info = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kimi-k3",
        "max_model_len": encoder.max_context,
    }

    def check_model_name(name: str | None) -> None:
        if name is not None and name not in names:
            message = f"There is no model {name!r:.80}. This server has {model_name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def respond(request: Request, request_class: type[ApiRequest]) -> Response:
        # The queue is checked before each costly step, so that a busy server refuses cheaply.
        engine.check_capacity()
        body = await read_body(request)
        loop = asyncio.get_running_loop()

        def prepare() -> Completion:
            parsed = parse_request(request_class, body, encoder.check_estimated_length)
            check_model_name(parsed.model)
            engine.check_capacity()
            return Completion(parsed, encoder, model_name, loop)

        completion = await loop.run_in_executor(encoding_pool, prepare)
        return CompletionResponse(completion, engine)

    async def authorize(request: Request) -> None:
        check_access(request, api_key)

    authorized = [Depends(authorize)]

    @app.get("/health")
    async def health() -> Response:
        state = {
            "status": "stopping" if engine.is_stopped else "ok",
            "running": len(engine.running),
            "waiting": len(engine.waiting),
        }
        return json_response(state, 503 if engine.is_stopped else 200)

    @app.get("/v1/models", dependencies=authorized)
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model_info]})

    @app.get("/v1/models/{name:path}", dependencies=authorized)
    async def retrieve_model(name: str) -> Response:
        check_model_name(name)
        return json_response(model_info)

    @app.post("/v1/chat/completions", dependencies=authorized)
    async def complete_chat(request: Request) -> Response:
        return await respond(request, ChatRequest)

    @app.post("/v1/completions", dependencies=authorized)
    async def complete_text(request: Request) -> Response:
        return await respond(request, CompletionRequest)

    return app
