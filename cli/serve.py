"""`kimi-k3 serve`: starting and stopping the server.

HTTP is served from a thread of its own. The model runs on the main thread, where a signal can end a long pass.
"""

import argparse
import atexit
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedModel

from ..offload.budget import AMPLE_CHUNK_TOKENS, MIN_CHUNK_TOKENS
from .source import find_checkpoint, load_model_from_args, load_processor, read_config

try:
    import uvicorn
    from fastapi import FastAPI

    from ..server.app import build_app, is_loopback
    from ..server.engine import Engine
    from ..server.prompts import RequestEncoder
except ImportError as error:
    raise ValueError(f"serve needs FastAPI and uvicorn, from the extra [serve] ({error})") from error

API_KEY_VARIABLE = "KIMI_K3_API_KEY"
# The default context is never shorter than this. The full model's cache for it takes under 0.2 GB.
MIN_DEFAULT_CONTEXT = 4096
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopOnSignal:
    """Handles SIGTERM and SIGINT. It interrupts loading, or stops the `engine` once there is one."""

    def __init__(self) -> None:
        self.engine: Engine | None = None

    def install(self) -> None:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self.handle)

    def handle(self, *_: object) -> None:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)  # A second signal ends the process at once.
        if self.engine is None:
            raise KeyboardInterrupt
        self.engine.is_stopped = True
        if self.engine.is_in_pass:  # Anywhere else, the exception could leave the engine's lock taken.
            raise KeyboardInterrupt


def serve(args: argparse.Namespace) -> None:
    """Serve the model until a signal arrives."""
    api_key = read_api_key(args)
    stop_on_signal = StopOnSignal()
    stop_on_signal.install()
    # The socket is opened before the model loads, so that a port in use is reported at once.
    with contextlib.suppress(KeyboardInterrupt), listen(args.host, args.port) as listener:
        engine, app = build_server(args, api_key)
        stop_on_signal.engine = engine
        gc.freeze()  # Each full collection would otherwise stall every stream for half a second.
        atexit.register(gc.unfreeze)
        with serving(app, listener):
            host = f"[{args.host}]" if is_ipv6(args.host) else args.host
            port = listener.getsockname()[1]  # With `--port 0`, the system has chosen it.
            print(f"Serving {args.model} at http://{host}:{port}/v1", flush=True)
            engine.run()


def read_api_key(args: argparse.Namespace) -> str | None:
    """Return the key from the option or the environment. Only a server on a loopback address may go without one."""
    api_key = os.environ.get(API_KEY_VARIABLE) if args.api_key is None else args.api_key
    if api_key is None:
        if not is_loopback(args.host):
            raise ValueError(f"Other machines could reach {args.host}, so it needs --api-key or {API_KEY_VARIABLE}")
        return None
    if not api_key.strip():
        raise ValueError("The API key is empty")
    return api_key.strip()


def is_ipv6(host: str) -> bool:
    return ":" in host


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}") from error
    # Without this, the body of a reply would wait until the client has acknowledged its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def build_server(args: argparse.Namespace, api_key: str | None) -> tuple[Engine, FastAPI]:
    """Load the model, and return the engine that runs it and the web application that feeds the engine."""
    folder = find_checkpoint(args.model, args.revision)
    processor = load_processor(folder, args)
    model_context = read_config(folder).get_text_config().max_position_embeddings
    if args.max_context is not None and args.max_context > model_context:
        raise ValueError(f"--max-context is {args.max_context:,}, and this model's context is {model_context:,}")
    model = load_model_from_args(folder, args)

    # This comes before the prefix store claims its share, because the engine makes that give way to a long request.
    max_context = args.max_context or default_context(model.base_model)
    prefixes = model.prefix_store(args.prefix_memory)
    prefixes.watches_model = False  # Nothing changes the weights while the server runs.
    chunk_size = args.prompt_chunk or default_chunk_size(model.base_model, max_context)
    engine = Engine(model, prefixes, args.max_batch, args.max_queue, chunk_size)
    encoder = RequestEncoder(model, processor, max_context)
    return engine, build_app(engine, encoder, model_names(args.model), api_key)


def default_context(model: PreTrainedModel) -> int:
    """Return the model's context as far as the budgets hold it, and tell the user if that is less."""
    model_context = model.config.max_position_embeddings
    context = min(model_context, max(MIN_DEFAULT_CONTEXT, model.runtime.longest_context(model)))
    if context < model_context:
        print(
            f"kimi-k3: the memory budget limits the context to {context:,} of the model's {model_context:,} tokens. "
            "--max-context overrides this",
            file=sys.stderr,
        )
    return context


def default_chunk_size(model: PreTrainedModel, max_context: int) -> int:
    """Take larger chunks of prompts if each one copies experts to a GPU again, or reads weights from disk again."""
    if model.runtime.copies_experts(model):
        return max_context  # The runtime cuts this to what fits.
    return AMPLE_CHUNK_TOKENS if model.runtime.reads_from_disk else MIN_CHUNK_TOKENS


def model_names(source: str) -> list[str]:
    """List the names that clients may ask for. The server gives the first, which for a folder is its own name."""
    path = Path(source)
    main_name = path.resolve().name if path.exists() else source
    return [main_name, source, "kimi-k3"]


@contextlib.contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    """Answer HTTP requests on another thread until the block ends."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5, lifespan="off"))
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
