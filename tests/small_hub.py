"""An imitation of the Hub on loopback, with revisions, large files' hashes, ranges, and a log of what it sent."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import close_session, constants, hf_api

LARGE_SUFFIXES = (".safetensors", ".model")


class Request(NamedTuple):
    revision: str
    name: str | None  # This is None for a request to the API.
    num_bytes: int  # These are the bytes of the file that were sent.


class Hub(ThreadingHTTPServer):
    """Serves the same commits under any repository's name but those in `unknown`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        self.unknown = set()
        self.log = []
        self.honours_ranges = True
        self.before_request = lambda name: None

    def commit(self, folder, branch="main"):
        """Make a folder's files, as they are now, the head of a branch. Gives the commit's hash."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.branches[branch] = commit
        return commit

    def shards_with_weights_sent(self):
        """Names the shards of which any byte after the header has been sent."""
        names = set()
        for revision, name, num_bytes in self.log:
            if name and name.endswith(".safetensors") and num_bytes:
                contents = self.commits[self.branches.get(revision, revision)][name]
                if num_bytes > 8 + int.from_bytes(contents[:8], "little") or num_bytes == len(contents):
                    names.add(name)
        return names

    def handle_error(self, *_):
        """A client may hang up once it has read enough."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        parts = [unquote(part) for part in urlparse(self.path).path.strip("/").split("/")]
        is_api = parts[0] == "api"
        if is_api and parts[1] != "models":
            return self.reply(404, {})
        # The paths are /api/models/OWNER/NAME[/KIND/REVISION[/FOLDER]] and /OWNER/NAME/resolve/REVISION/FILE.
        owner, repository, *rest = parts[2:] if is_api else parts
        kind, revision, *names = rest or ("revision", "main")
        name = "/".join(names)
        hub.before_request(None if is_api else name)
        commit = hub.branches.get(revision, revision)
        if f"{owner}/{repository}" in hub.unknown:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if name and (is_api or name not in files):
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if not is_api:
            return self.send_file(revision, commit, name)

        hub.log.append(Request(revision, None, 0))
        if kind == "tree":
            answer = [describe(name, contents) for name, contents in files.items()]
        else:
            answer = {"id": f"{owner}/{repository}", "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        self.reply(200, {}, json.dumps(answer).encode())

    do_HEAD = do_GET

    def send_file(self, revision, commit, name):
        contents = self.server.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{git_hash(contents)}"'}
        if name.endswith(LARGE_SUFFIXES):
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(contents).hexdigest()}"'
        status = 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.honours_ranges:
            status = 206
            start = int(wanted[1])
            end = min(int(wanted[2] or len(contents)) + 1, len(contents))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(contents)}"
            contents = contents[start:end]
        self.server.log.append(Request(revision, name, len(contents) if self.command == "GET" else 0))
        self.reply(status, headers, contents)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def git_hash(contents):
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def describe(name, contents):
    entry = {"type": "file", "path": name, "size": len(contents), "oid": git_hash(contents)}
    if name.endswith(LARGE_SUFFIXES):
        # Git holds only a pointer to a large file, so its own hash says nothing about the contents.
        sha256 = hashlib.sha256(contents).hexdigest()
        entry |= {"oid": git_hash(sha256.encode()), "lfs": {"oid": sha256, "size": len(contents), "pointerSize": 134}}
    return entry


@contextlib.contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def serving_hub(folder):
    """Serves one folder, and gives the value for `HF_ENDPOINT`."""
    with running_hub() as hub:
        hub.commit(folder)
        yield hub.endpoint


def only_loopback(look_up):
    def checked(host, *arguments, **options):
        assert host == "127.0.0.1", "a request was about to leave for the real Hub"
        return look_up(host, *arguments, **options)

    return checked


@pytest.fixture
def hub(tmp_path, monkeypatch, offline):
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


@pytest.fixture
def offline(monkeypatch):
    """Keeps this process from the real Hub."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
