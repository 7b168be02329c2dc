"""A server in this process, on a loopback port of its own."""

import contextlib
import threading
import time

import openai

from kimi_k3.cli.main import build_parser
from kimi_k3.cli.serve import build_server, listen, serving


@contextlib.contextmanager
def running(*options, key=None):
    """Gives a client, which also has the `engine`."""
    engine, app = build_server(build_parser().parse_args(["serve", "--dtype", "float32", *map(str, options)]), key)
    thread = threading.Thread(target=engine.run)
    with listen("127.0.0.1", 0) as listener, serving(app, listener):
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120) as client:
                client.engine = engine
                yield client
        finally:
            engine.stop()
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
