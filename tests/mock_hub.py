"""A Hugging Face Hub on loopback, for the real client: datasets and models, downloads and uploads.

with serve_hub(tmp_path) as hub:    # this process and its children now talk to it alone
    hub.publish("me/robot", folder, repo_type="dataset", revisions=("main", "v3.0"))
    ...
    hub.files("me/policy"), hub.downloads, hub.requests
"""

import base64
import hashlib
import json
import random
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

USER = "tester"
_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(\w+)(?:/([^/]+)(?:/(.+))?)?)?/?")
_RESOLVE = re.compile(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Repo:
    private: bool = False
    refs: dict[str, str] = field(default_factory=dict)
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)

    def commit(self, files, revisions=("main",)):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files), id(self))).encode()).hexdigest()
        self.commits[sha] = files
        self.refs |= dict.fromkeys(revisions, sha)
        return sha


class Trouble(NamedTuple):
    status: int | None = None
    """Answer with this error."""
    cut_at: float | None = None
    """Drop the connection after this share of the answer."""
    bytes_per_s: float | None = None
    ignores_range: bool = False
    garbles: bool = False


def unreliable(seed, *, refusals=0.15, drops=0.15, bytes_per_s=2e6):
    """For `MockHub.trouble`: a slow Hub, which answers some requests with 429 or 503 and drops others."""
    rng = random.Random(seed)

    def trouble(method, path):
        if rng.random() < refusals:
            return Trouble(status=rng.choice([429, 429, 503]))
        return Trouble(None, rng.random() if rng.random() < drops else None, bytes_per_s, rng.random() < 0.1)

    return trouble


class Refused(Exception):
    def __init__(self, status, code):
        self.status, self.code = status, code


class MockHub:
    def __init__(self):
        self.url = ""
        self.repos: dict[tuple[str, str], Repo] = {}
        self.requests: list[tuple[str, str]] = []
        """The method and path of every request."""
        self.downloads: list[str] = []
        """The name of every file that was sent."""
        self.fail: str | None = None
        """Requests whose path matches this pattern, such as "/commit/", get a 403."""
        self.trouble: Callable[[str, str], Trouble] = lambda method, path: Trouble()
        """Decides what goes wrong with each request. It may also take its time."""
        self.sent: Counter[str] = Counter()
        """The bytes that were sent, by path."""

    def publish(self, repo_id, folder, *, repo_type="model", revisions=("main",)) -> str:
        """Commit the folder's files as the whole repository, and return the commit."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return self.repos.setdefault((repo_type, repo_id), Repo()).commit(files, revisions)

    def files(self, repo_id, *, repo_type="model", revision="main") -> dict[str, bytes]:
        return self._find(repo_type, repo_id, revision)[2]

    def answer(self, method, path, body):
        """JSON, or the bytes and headers of a file."""
        self.requests.append((method, path))
        if self.fail and re.search(self.fail, path):
            raise Refused(403, "Forbidden")
        if path == "/api/whoami-v2":
            return {"name": USER, "type": "user", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        if path == "/api/validate-yaml":
            return {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if match := _API.fullmatch(path):
            return self._api(*(part and unquote(part) for part in match.groups()), body)
        if match := _RESOLVE.fullmatch(path):
            dataset, repo_id, revision, name = (part and unquote(part) for part in match.groups())
            _, sha, files = self._find("dataset" if dataset else "model", repo_id, revision)
            if name not in files:
                raise Refused(404, "EntryNotFound")
            if method == "GET":
                self.downloads.append(name)
            return files[name], {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
        raise Refused(404, "NotFound")

    def _find(self, repo_type, repo_id, revision):
        if (repo := self.repos.get((repo_type, repo_id))) is None:
            raise Refused(404, "RepoNotFound")
        sha = repo.refs.get(revision or "main", revision)
        if sha not in repo.commits:
            raise Refused(404, "RevisionNotFound")
        return repo, sha, repo.commits[sha]

    def _create(self, request):
        repo_type, repo_id = (
            request.get("type") or "model",
            f"{request.get('organization') or USER}/{request['name']}",
        )
        if (repo_type, repo_id) not in self.repos:
            private = bool(request.get("private")) or request.get("visibility") == "private"
            self.repos[repo_type, repo_id] = Repo(private)
            self.repos[repo_type, repo_id].commit({})
        return {"url": f"{self.url}/{'datasets/' * (repo_type == 'dataset')}{repo_id}"}

    def _api(self, repo_type, repo_id, action, revision, subpath, body):
        repo, sha, files = self._find(repo_type, repo_id, None if action in ("refs", "tag") else revision)
        if action in (None, "revision"):
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return {"id": repo_id, "sha": sha, "private": repo.private, "siblings": siblings}
        if action == "refs":
            refs = [{"name": name, "ref": name, "targetCommit": commit} for name, commit in repo.refs.items()]
            tags = [ref for ref in refs if ref["name"] != "main"]
            return {"branches": [ref for ref in refs if ref not in tags], "tags": tags, "converts": []}
        if action == "tag":
            repo.refs[json.loads(body)["tag"]] = self._find(repo_type, repo_id, revision)[1]
            return {}
        if action == "tree":
            return [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                | ({"lfs": _pointer(content)} if name.endswith((".mp4", ".parquet")) else {})
                for name, content in files.items()
                if name.startswith(subpath or "")
            ]
        if action == "preupload":
            offered = json.loads(body)["files"]
            return {
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in offered
                ]
            }
        if action == "commit":
            files = dict(files)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            sha = repo.commit(files, [revision])
            return {"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"}
        raise Refused(404, "NotFound")


def _pointer(content):
    return {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}


class _Handler(BaseHTTPRequestHandler):
    def _respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub, path = self.server.hub, urlsplit(self.path).path
        trouble = hub.trouble(self.command, path)
        try:
            if trouble.status:
                raise Refused(trouble.status, "TryLater")
            status, answer = 200, hub.answer(self.command, path, body)
        except Refused as refusal:
            content = json.dumps({"error": refusal.code}).encode()
            status, answer = refusal.status, (content, {"X-Error-Code": refusal.code})
        content, headers = answer if isinstance(answer, tuple) else (json.dumps(answer).encode(), {})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span and status == 200 and not trouble.ignores_range:
            first, last = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            headers = headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
            status, content = 206, content[first : last + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):  # the client has gone
                self._send(path, content[::-1] if trouble.garbles else content, trouble)

    def _send(self, path, content, trouble):
        content = content if trouble.cut_at is None else content[: int(trouble.cut_at * len(content))]
        size = 4096 if trouble.bytes_per_s else len(content) + 1
        for start in range(0, len(content), size):
            self.server.hub.sent[path] += self.wfile.write(content[start : start + size])
            time.sleep(size / trouble.bytes_per_s if trouble.bytes_per_s else 0)

    do_GET = do_HEAD = do_POST = _respond

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(home) -> Iterator[MockHub]:
    """Also moves the client's caches and LeRobot's home into the folder `home`, and sets a made-up token."""
    from huggingface_hub import constants, hf_api

    hub, home = MockHub(), Path(home)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub, hub.url = hub, f"http://127.0.0.1:{server.server_port}"
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": home / "huggingface",
            "HF_HUB_CACHE": home / "huggingface/hub",
            "HF_LEROBOT_HOME": home / "lerobot",
            "HF_TOKEN": "hf_made_up",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_XET": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            patch.setenv(name, str(value))
        # The client read the environment when it was imported.
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(variables["HF_HUB_CACHE"]),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        _forget_transformers_client()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
            _forget_transformers_client()


def _forget_transformers_client():
    """Newer transformers keeps one client, with the endpoint of its first use."""
    if module := sys.modules.get("transformers.utils.hub"):
        module._hf_api = None
