"""Enough of the Hub, on 127.0.0.1, for the real client to push to and load from."""

import base64
import hashlib
import json
import re
import threading
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standin"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        contents = sorted((name, zlib.crc32(data)) for name, data in self.files.items())
        return hashlib.sha1(repr(contents).encode()).hexdigest()


class StandIn(ThreadingHTTPServer):
    """`faults` lists what goes wrong next: (a part of the path, a status or "drop")."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults = {}, {}, []
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, value, status=200, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, content in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.faults and hub.faults[0][0] in path:
            fault = hub.faults.pop(0)[1]
            return None if fault == "drop" else self.answer({"error": "as ordered"}, fault)
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.answer({})
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not known:
            return self.answer({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
            return self.answer({"url": f"{hub.url}/{name}"}, status)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/[^/]+/?(.*))?", path)
        repo = hub.repos.get(route[1]) if route else None
        if repo is None or (repo.private and not known):
            return self.answer({"error": "Repository not found"}, 404 if known else 401, X_Error_Code="RepoNotFound")
        return getattr(self, route[2] or "revision")(repo, route, body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def revision(self, repo, route, body):
        self.answer(
            {
                "id": route[1],
                "private": repo.private,
                "sha": repo.sha,
                "siblings": [{"rfilename": name} for name in repo.files],
            }
        )

    def tree(self, repo, route, body):
        self.answer(
            [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in repo.files.items()
                if name.startswith(route[3])
            ]
        )

    def resolve(self, repo, route, body):
        if (data := repo.files.get(route[3])) is None:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=repo.sha)
        return self.answer(data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', X_Repo_Commit=repo.sha)

    def preupload(self, repo, route, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        self.answer(
            {
                "files": [
                    {
                        "path": path,
                        "shouldIgnore": False,
                        "uploadMode": "lfs" if path.endswith(".safetensors") else "regular",
                    }
                    for path in paths
                ]
            }
        )

    def info(self, repo, route, body):
        objects = json.loads(body)["objects"]
        self.answer(
            {
                "objects": [
                    item | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}}
                    for item in objects
                ]
            }
        )

    def commit(self, repo, route, body):
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "deletedFile":
                del repo.files[value["path"]]
            elif key != "header":
                repo.files[value["path"]] = (
                    self.server.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                )
        repo.commits += 1
        self.answer({"commitUrl": f"{self.server.url}/{route[1]}/commit/{repo.sha}", "commitOid": repo.sha})
