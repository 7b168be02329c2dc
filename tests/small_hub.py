"""An imitation of the Hub on loopback, which serves one folder as the only commit of any repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "ab" * 20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, parts = self.server.files, unquote(urlparse(self.path).path).strip("/").split("/")
        if parts[0] != "api":  # /owner/name/resolve/revision/file
            body = files.get("/".join(parts[4:]))
        elif "tree" in parts:  # /api/models/owner/name/tree/revision/folder
            listed = [{"type": "file", "path": name, "size": len(x), "oid": tag(x)} for name, x in files.items()]
            body = None if parts[6:] else json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "/".join(parts[2:4]), "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": f'"{tag(body)}"'}
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body or b"")}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def tag(contents):
    return hashlib.sha1(contents).hexdigest()


@contextlib.contextmanager
def serving_hub(folder):
    """Gives the value for `HF_ENDPOINT`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        server.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
