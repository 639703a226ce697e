"""A stand-in for the Hugging Face Hub on loopback, with the routes that creating and uploading use."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FIRST_COMMIT = "0" * 40


class Hub(ThreadingHTTPServer):
    """`repos` maps a repository to its branches, and each branch to its files' bytes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.commits, self.tokens = {}, {}, [], set()
        self.refuses = lambda route, body: False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, path, body):
        if self.refuses(path, body):
            return 403, {"error": "This token may not write."}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        repo, route, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/([^/]+)", path).groups()
        branches, branch = self.repos[repo], unquote(branch)
        if route == "branch":
            is_from_start = json.loads(body).get("startingPoint") == FIRST_COMMIT
            branches[branch] = {} if is_from_start else dict(branches["main"])
            return 200, {}
        if branch not in branches:
            return 404, {"error": "Invalid rev id"}
        if route == "tree":
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in branches[branch]]
        if route == "commits":
            rest = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
            return 200, [{"id": "1" * 40, **rest}, {"id": FIRST_COMMIT, **rest}]
        if route == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]}
        return self._commit(repo, branches[branch], map(json.loads, body.splitlines()))

    def _create(self, request):
        repo = f"{request['organization'] or 'me'}/{request['name']}"
        status = 409 if repo in self.repos else 200
        self.repos.setdefault(repo, {"main": {}})
        self.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
        return status, {"url": f"{self.url}/{repo}"}

    def _commit(self, repo, files, operations):
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "header":
                self.commits.append(value["summary"])
            elif kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'1' * 40}", "commitOid": "1" * 40}

    def download(self, repo, branch, folder):
        for name, content in self.repos[repo][branch].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.tokens.add(self.headers.get("Authorization"))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(urlsplit(self.path).path, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
