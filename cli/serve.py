"""`kimi-k3 serve`. The model runs on the main thread, where a signal can end a long pass."""

import argparse
import atexit
import contextlib
import gc
import os
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..offload.budget import AMPLE_CHUNK_TOKENS, MIN_CHUNK_TOKENS
from .source import find, load_processor, load_to_run

try:
    import uvicorn

    from ..server.app import build_app, is_loopback
    from ..server.engine import Engine
    from ..server.prompts import Prompter
except ImportError as error:
    raise ValueError(f"serve needs FastAPI and uvicorn, from the extra [serve] ({error})") from error

KEY_VARIABLE = "KIMI_K3_API_KEY"
DEFAULT_CONTEXT = 131072
SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(args: argparse.Namespace) -> None:
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise ValueError("The API key is empty")
    if key is None and not is_loopback(args.host):
        raise ValueError(f"Other machines could reach {args.host}, so it needs --api-key or {KEY_VARIABLE}")

    engine: Engine | None = None

    def interrupt(*_: object) -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        if engine is not None:
            engine.is_stopped = True
        if engine is None or engine.is_in_pass:  # anywhere else, it could leave the engine's lock taken
            raise KeyboardInterrupt

    for number in SIGNALS:
        signal.signal(number, interrupt)
    with contextlib.suppress(KeyboardInterrupt), listen(args.host, args.port) as listener:
        engine, app = build(args, key and key.strip())
        gc.freeze()  # or each full collection would stall every stream for half a second
        atexit.register(gc.unfreeze)
        with serving(app, listener):
            host = f"[{args.host}]" if ":" in args.host else args.host
            print(f"Serving {args.model} at http://{host}:{listener.getsockname()[1]}/v1", flush=True)
            engine.run()


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}") from error
    # Otherwise a reply would wait for the receipt of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def build(args: argparse.Namespace, key: str | None) -> tuple[Engine, Any]:
    folder = find(args.model)
    processor, model = load_processor(folder, args), load_to_run(folder, args)
    longest = model.config.get_text_config().max_position_embeddings
    if (args.max_context or 0) > longest:
        raise ValueError(f"--max-context is {args.max_context:,}, and this model's context is {longest:,}")
    # Each chunk reads whatever is on disk again.
    chunk = args.prompt_chunk or (AMPLE_CHUNK_TOKENS if model.base_model.runtime.reads_from_disk else MIN_CHUNK_TOKENS)
    engine = Engine(model, model.prefix_store(args.prefix_memory), args.max_batch, args.max_queue, chunk)
    engine.prefixes.watches_model = False
    prompter = Prompter(model, processor, args.max_context or min(longest, DEFAULT_CONTEXT))
    name = Path(args.model).resolve().name if Path(args.model).exists() else args.model
    return engine, build_app(engine, prompter, [name, args.model, "kimi-k3"], key)


@contextlib.contextmanager
def serving(app: Any, listener: socket.socket) -> Iterator[None]:
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5, lifespan="off"))
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
