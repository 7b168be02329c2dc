import io
import socket
import sys

import pytest
from huggingface_hub import close_session, constants, hf_api
from small_hub import running_hub

from kimi_k3.cli.main import main


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def only_loopback(look_up):
    def checked(host, *arguments, **options):
        assert host == "127.0.0.1", "a request was about to leave for the real Hub"
        return look_up(host, *arguments, **options)

    return checked


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub on loopback, which this process uses with an empty `cache`, from an empty working folder."""
    with running_hub() as hub:
        hub.cache = tmp_path / "cache"
        settings = {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback(socket.getaddrinfo))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")
        close_session()
        yield hub
        close_session()
