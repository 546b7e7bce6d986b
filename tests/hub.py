"""A Hub on loopback, with the routes that `huggingface_hub` uses to check access and to push through Git LFS."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_made_up_for_tests"


@dataclass
class Repo:
    private: bool
    writable: bool = True
    files: dict = field(default_factory=dict)
    commits: int = 0


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs = {}, {}
        self.access = {"role": "write"}
        self.refuses = None
        """Requests whose path holds this are answered 400."""

    def download(self, repo, folder):
        folder.mkdir()
        for name, content in self.repos[repo].files.items():
            (folder / name).write_bytes(content)
        return folder

    def answer(self, path, body):
        if path == "/api/whoami-v2":
            teams = [{"name": "Team", "roleInOrg": "write"}, {"name": "readers", "roleInOrg": "read"}]
            return 200, {"name": "me", "orgs": teams, "auth": {"accessToken": self.access}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            self.repos[name] = Repo(private=asked.get("private", asked.get("visibility") == "private"))
            return 200, {"url": f"{self.url}/{name}"}
        if path.endswith(".git/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{self.url}/blob"}}}
            return 200, {"objects": [blob | upload for blob in json.loads(body)["objects"]]}
        if path == "/blob":
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*).*", path).groups()
        if (repo := self.repos.get(name)) is None:
            return 404, {"error": "Repository not found"}
        if not action:
            return 200, {"id": name, "private": repo.private, "siblings": [{"rfilename": file} for file in repo.files]}
        if not repo.writable:
            return 403, {"error": "No write access"}
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if action == "commit":
            self.commit(repo, [json.loads(line) for line in body.splitlines()])
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {}

    def commit(self, repo, operations):
        repo.commits += 1
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repo.files[value["path"]]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path != "/blob" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, reply = 401, {"error": "Invalid credentials in Authorization header"}
        elif hub.refuses and hub.refuses in path:
            status, reply = 400, {"error": "Out of storage"}
        else:
            status, reply = hub.answer(path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if "error" in reply:
            self.send_header("X-Error-Message", reply["error"])
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, folder):
    """The client talks to this Hub alone, and knows no token but the test's."""
    with Hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HF_TOKEN_PATH": str(folder / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
