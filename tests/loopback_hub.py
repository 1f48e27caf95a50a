"""A stand-in for the Hugging Face Hub on 127.0.0.1, for the real clients to talk to.

with LoopbackHub() as hub:
    data = publish_bdd100k(hub, "org/bdd", images=40)
    hub.fail("429", times=3, path="/resolve/")
    subprocess.run(["hf-daod", "inspect", data], env=hub.env)
    with hub.in_process():
        ...
"""

import base64
import hashlib
import json
import os
import re
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from tests.data.streams.miniatures import bdd100k_files

USER = "tester"
WRITE_TOKEN = "hf_loopbackWriteToken"
READ_TOKEN = "hf_loopbackReadToken"
TREE_PAGE = 1000  # entries, as on the Hub


@dataclass
class Repo:
    private: bool = False
    gated: bool = False  # towards everyone, since nobody has accepted its terms
    commits: dict = field(default_factory=dict)  # id to {path: content}, oldest first

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        before = self.files if self.commits else {}
        self.commits[os.urandom(20).hex()] = {**before, **files}
        return self.head


@dataclass
class Request:
    method: str
    path: str
    body: bytes
    status: int = 0  # stays 0 when the connection was dropped before the answer
    sent: int = 0  # bytes of the answer's body


@dataclass
class Fault:
    kind: str
    times: float
    path: str
    every: int
    headers: dict
    seen: int = 0
    fired: int = 0


class Refusal(Exception):
    def __init__(self, status, message, code="", **extra):
        headers = {"X-Error-Message": message, "X-Error-Code": code}
        self.answer = (status, {"error": message, **extra}, headers)


class LoopbackHub:
    """`USER` owns both tokens and may write under their own name alone. Anyone may read a public repository."""

    def __init__(self):
        self.repos = {}  # by ("models" or "datasets", id)
        self.requests = []
        self.strays = []  # requests meant for another host: `env` names this server as their proxy, and it refuses them
        self._faults = []
        self._large_files = {}
        self._lock = threading.Lock()

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._home.cleanup()

    @property
    def env(self):
        """The whole environment of a child process, logged in with `WRITE_TOKEN`."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not re.match(r"HF_(?!DAOD)|HUGGING_?FACE|.*_proxy$", name, re.IGNORECASE)
        }
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": self._home.name,
            "HF_TOKEN": WRITE_TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_DAOD_RETRY_SECONDS": "0.3",
            "http_proxy": self.url,
            "https_proxy": self.url,
            "no_proxy": "127.0.0.1",
        }

    @contextmanager
    def in_process(self, token=WRITE_TOKEN):
        """Point this process's clients here. They read most of the environment once, at import."""
        from huggingface_hub import close_session, constants, hf_api

        home = Path(self._home.name)
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(hf_api.api, "endpoint", self.url))
            if "transformers.utils.hub" in sys.modules:  # it keeps a client of its own
                stack.enter_context(mock.patch("transformers.utils.hub._hf_api", None))
            stack.enter_context(mock.patch.multiple(constants, **settings))
            stack.enter_context(mock.patch.dict(os.environ, self.env | {"HF_TOKEN": token or ""}, clear=True))
            stack.callback(close_session)
            close_session()  # a client keeps the proxies that it was created with
            yield self

    def publish(self, repo, files, *, kind="datasets", private=False, gated=False):
        """Commit `files`, {path: bytes or text}, creating the repository if need be. Returns the commit's id."""
        contents = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        return self.repos.setdefault((kind, repo), Repo(private, gated)).commit(contents)

    def fail(self, kind, *, times=1, path="", every=1, headers=None):
        """Spoil every `every`th request whose path holds `path`, `times` times (`math.inf` for good).

        `kind` is a status such as "429", "drop" (no answer) or "cut" (half of the answer's body).
        An upload is interrupted by `path="/lfs/"` or `path="/commit/"`. The result counts in `fired`.
        """
        self._faults.append(Fault(kind, times, path, every, headers or {}))
        return self._faults[-1]

    def heal(self):
        self._faults.clear()

    def bytes_sent(self, path=""):
        return sum(request.sent for request in self.requests if path in request.path)

    def _next_fault(self, path):
        with self._lock:
            for fault in self._faults:
                if fault.path in path and fault.fired < fault.times:
                    fault.seen += 1
                    if fault.seen % fault.every == 0:
                        fault.fired += 1
                        return fault
        return None


def publish_bdd100k(hub, repo="org/bdd100k", images=40, layout="parquet", **shape):
    """Publish `bdd100k_files(images, layout, **shape)` and return its `hf://` address."""
    hub.publish(repo, bdd100k_files(images, layout, **shape))
    return f"hf://datasets/{repo}"


_API = r"/api/(models|datasets)/([^/]+/[^/]+)"
_ROUTES = {
    r"/api/whoami-v2": "whoami",
    r"/api/repos/create": "create",
    r"/api/validate-yaml": "validate",
    _API + r"(?:/revision/([^/]+))?": "info",
    _API + r"/auth-check(/write)?": "check",
    _API + r"/tree/([^/]+)/?(.*)": "tree",
    _API + r"/paths-info/([^/]+)": "paths",
    _API + r"/preupload/main": "preupload",
    _API + r"/commit/main": "commit",
    r"/(?:(datasets)/)?([^/]+/[^/]+)\.git/info/lfs/objects/batch": "batch",
    r"/lfs/(\w+)": "store",
    r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)": "resolve",
}


def _entry(path, content):
    return {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(path.encode()).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    """Each route returns (status, JSON value or bytes, headers)."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def serve(self):
        self.hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        request = Request(self.command, unquote(self.path), self.body)
        self.hub.requests.append(request)
        fault = self.hub._next_fault(request.path)
        kind = fault.kind if fault else ""
        self.close_connection = kind in ("drop", "cut")
        if kind == "drop":
            return
        request.status, content, headers = (int(kind), {}, fault.headers) if kind.isdigit() else self.route()
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json", **headers}
        self.send_response(request.status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(content) // 2 if kind == "cut" else len(content)
            self.wfile.write(content[: request.sent])

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = serve

    def route(self):
        if not self.path.startswith("/"):
            self.hub.strays.append(self.path)
            return Refusal(403, "This server is no proxy").answer
        address = urlsplit(self.path)
        self.query = {name: values[0].lower() for name, values in parse_qs(address.query).items()}
        for pattern, name in _ROUTES.items():
            if match := re.fullmatch(pattern, address.path):
                try:
                    return getattr(self, name)(*(unquote(part or "") for part in match.groups()))
                except Refusal as refusal:
                    return refusal.answer
        return Refusal(404, "No such route").answer

    def authenticate(self):
        if self.token not in (READ_TOKEN, WRITE_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")

    def require_write(self, name):
        self.authenticate()
        if self.token != WRITE_TOKEN or not name.startswith(f"{USER}/"):
            raise Refusal(403, "You have no right to write here")

    def find(self, kind, name, *, content=False):
        if self.token:
            self.authenticate()
        repo = self.hub.repos.get((kind or "models", name))
        if repo is None or (repo.private and not (self.token and name.startswith(f"{USER}/"))):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if content and repo.gated:
            raise Refusal(403 if self.token else 401, "Access is restricted", "GatedRepo")
        return repo

    def checkout(self, repo, revision):
        commit = repo.head if revision in ("", "main") else revision
        if commit not in repo.commits:
            raise Refusal(404, "Revision not found", "RevisionNotFound")
        return commit, repo.commits[commit]

    def whoami(self):
        self.authenticate()
        role = "write" if self.token == WRITE_TOKEN else "read"
        return 200, {"type": "user", "name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}}, {}

    def create(self):
        wish = json.loads(self.body)
        name = f"{wish['organization'] or USER}/{wish['name']}"
        self.require_write(name)
        kind, url = wish.get("type", "model") + "s", f"{self.hub.url}/{name}"
        if (kind, name) in self.hub.repos:
            raise Refusal(409, "The repository exists", url=url)
        self.hub.publish(name, {}, kind=kind, private=wish.get("visibility") == "private")
        return 200, {"url": url}, {}

    def validate(self):
        return 200, {}, {}

    def info(self, kind, name, revision):
        repo = self.find(kind, name)
        commit, files = self.checkout(repo, revision)
        siblings = [{"rfilename": path, "size": len(content)} for path, content in files.items()]
        gated = "manual" if repo.gated else False
        return 200, {"id": name, "sha": commit, "private": repo.private, "gated": gated, "siblings": siblings}, {}

    def check(self, kind, name, write):
        self.find(kind, name, content=True)
        if write:
            self.require_write(name)
        return 200, {}, {}

    def tree(self, kind, name, revision, folder):
        _, files = self.checkout(self.find(kind, name), revision)
        folders = {str(parent) for path in files for parent in Path(path).parents} - {"."}
        if folder and folder not in folders:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)]
        entries += [_entry(path, content) for path, content in sorted(files.items())]
        recursive = self.query.get("recursive", "false")
        inside = re.compile(re.escape(folder and f"{folder}/") + (".+" if recursive == "true" else "[^/]+"))
        entries = [entry for entry in entries if inside.fullmatch(entry["path"])]
        stop = int(self.query.get("cursor", 0)) + TREE_PAGE
        following = f'<{self.hub.url}{urlsplit(self.path).path}?recursive={recursive}&cursor={stop}>; rel="next"'
        return 200, entries[stop - TREE_PAGE : stop], {"Link": following} if stop < len(entries) else {}

    def paths(self, kind, name, revision):
        _, files = self.checkout(self.find(kind, name), revision)
        return 200, [_entry(path, files[path]) for path in parse_qs(self.body.decode())["paths"] if path in files], {}

    def preupload(self, kind, name):
        self.require_write(name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".parquet")) else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}, {}

    def batch(self, kind, name):
        self.require_write(name)
        objects = json.loads(self.body)["objects"]
        for large in objects:
            if large["oid"] not in self.hub._large_files:
                large["actions"] = {"upload": {"href": f"{self.hub.url}/lfs/{large['oid']}"}}
        return 200, {"objects": objects}, {}

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.hub._large_files[oid] = self.body
        return 200, {}, {}

    def commit(self, kind, name):
        self.require_write(name)
        files = {}
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.hub._large_files[line["value"]["oid"]]
        commit = self.find(kind, name).commit(files)
        return 200, {"commitOid": commit, "commitUrl": f"{self.hub.url}/{name}/commit/{commit}"}, {}

    def resolve(self, kind, name, revision, path):
        commit, files = self.checkout(self.find(kind, name, content=path != "README.md"), revision)
        if path not in files:
            status, body, headers = Refusal(404, "Entry not found", "EntryNotFound").answer
            return status, body, {"X-Repo-Commit": commit, **headers}
        content = files[path]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1((commit + path).encode()).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
            return 206, content[start:stop], {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}", **headers}
        return 200, content, headers
