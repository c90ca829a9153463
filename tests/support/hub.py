"""A stand-in for the Hub on loopback, with the routes and headers that huggingface_hub expects."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import constants

PLAIN_SUFFIXES = (".json", ".jsonl", ".csv", ".txt", ".md")  # all else is in Git LFS
ROUTE = re.compile(
    r"(?:/api)?(?:/(?P<kind>models|datasets))?/(?P<name>[^/]+/[^/]+)"
    r"/(?P<verb>revision|tree|paths-info|resolve|storage)/(?P<revision>[^/]+)/?(?P<path>.*)"
)
REPOSITORY = re.compile(r"/api/models/[^/]+/[^/]+")
UPLOAD = re.compile(
    r"(?:/api/models)?/(?P<name>[^/]+/[^/]+?)(?:\.git/info)?/(?P<verb>preupload|commit|lfs)/.*"
)


def files_in(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def serving(monkeypatch, cache):
    """Points this process and its children at a new Hub, with no token."""
    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # it speaks only Git LFS
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(cache))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.stop()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        """The commit and its files, by `models/OWNER/NAME` or `datasets/...`, and by revision."""
        self.gated, self.private, self.token = False, False, "hf_dummy"
        self.user, self.role = "maker", "write"
        """Whose the token is, and what it may do."""
        self.stored = {}
        """What was uploaded to Git LFS, by its hash."""
        self.page_size, self.heeds_ranges = 7, True
        self.requests, self.downloads, self.starts = 0, [], []
        self.tamper = lambda name, body: body
        """Gives what is really sent. Less than was announced is a dropped connection."""

    def commit(self, repository, files, branch="main"):
        revisions = self.repositories.setdefault(repository, {})
        commit = hashlib.sha1(f"{repository} {len(revisions)}".encode()).hexdigest()
        revisions[branch] = revisions[commit] = commit, files
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    @property
    def is_known(self):
        return self.headers["Authorization"] == f"Bearer {self.server.token}"

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests += 1
        asked = ROUTE.fullmatch(url.path + "/revision/main" * bool(REPOSITORY.fullmatch(url.path)))
        revisions = asked and hub.repositories.get(f"{asked['kind'] or 'models'}/{asked['name']}")
        if url.path == "/api/whoami-v2" and self.is_known:
            return self._json({"name": hub.user, "auth": {"accessToken": {"role": hub.role}}})
        if not revisions or (hub.private and not self.is_known):
            # It tells strangers nothing of whether a repository exists.
            return self._refuse(404, "RepoNotFound") if self.is_known else self._answer(401, {})
        if unquote(asked["revision"]) not in revisions:
            return self._refuse(404, "RevisionNotFound")
        self.commit, self.files = revisions[unquote(asked["revision"])]
        self.query, path = parse_qs(url.query), unquote(asked["path"])
        if asked["verb"] == "revision":
            siblings = [{"rfilename": name} for name in self.files]
            extra = {} if "expand" in self.query else {"siblings": siblings}
            facts = {"id": asked["name"], "sha": self.commit, "private": hub.private}
            return self._json(facts | extra)
        if asked["verb"] == "paths-info":
            form = parse_qs(self._body().decode())
            return self._json([self._item(name) for name in self._paths() if name in form["paths"]])
        if asked["verb"] == "tree":
            return self._tree(url.path, path)
        return self._file(path, is_stored=asked["verb"] == "storage")

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        hub, upload = self.server, UPLOAD.fullmatch(self.path)
        if not upload and self.path not in ("/api/repos/create", "/api/validate-yaml"):
            return self.do_GET()
        hub.requests += 1
        lines = list(map(json.loads, self._body().splitlines()))
        if self.path == "/api/validate-yaml":
            return self._json({})
        name = upload["name"] if upload else "{organization}/{name}".format(**lines[0])
        if not self.is_known:
            return self._answer(401, {})
        if hub.role == "read" or not name.startswith(f"{hub.user}/"):
            return self._answer(403, {})
        if not upload:
            hub.private = lines[0].get("private") or lines[0].get("visibility") == "private"
            hub.commit(f"models/{name}", {".gitattributes": b""})
            return self._json({"url": f"{hub.url}/{name}"})
        return getattr(self, f"_{upload['verb']}")(name, *lines)

    def do_PUT(self):
        body = self._body()
        self.server.stored[hashlib.sha256(body).hexdigest()] = body
        self._answer(200, {})

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _preupload(self, name, asked):
        modes = {
            file["path"]: "regular" if file["path"].endswith(PLAIN_SUFFIXES) else "lfs"
            for file in asked["files"]
        }
        files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        self._json({"files": files})

    def _lfs(self, name, asked):
        action = {"actions": {"upload": {"href": f"{self.server.url}/stored"}}}
        self._json({"objects": [item | action for item in asked["objects"]]})

    def _commit(self, name, header, *changes):
        hub = self.server
        head, files = hub.repositories[f"models/{name}"]["main"]
        if header["value"].get("parentCommit", head) != head:
            return self._answer(412, {})
        files = dict(files)
        for kind, value in ((change["key"], change["value"]) for change in changes):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = hub.stored[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        commit = hub.commit(f"models/{name}", files)
        return self._json({"commitUrl": f"{hub.url}/{name}/commit/{commit}", "commitOid": commit})

    def log_message(self, *_):
        pass

    def _paths(self):
        folders = {name[: m.start()] for name in self.files for m in re.finditer("/", name)}
        return sorted({*folders, *self.files})

    def _item(self, name):
        if name not in self.files:
            return {"type": "directory", "oid": _blob_id(name.encode()), "size": 0, "path": name}
        body = self.files[name]
        item = {"type": "file", "oid": _blob_id(body), "size": len(body), "path": name}
        if name.endswith(PLAIN_SUFFIXES):
            return item
        sha = hashlib.sha256(body).hexdigest()
        pointer = (
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha}\nsize {len(body)}\n"
        )
        lfs = {"oid": sha, "size": len(body), "pointerSize": len(pointer)}
        return item | {"oid": _blob_id(pointer.encode()), "lfs": lfs}

    def _tree(self, route, folder):
        assert self.query["recursive"] == ["true"]
        names = [name for name in self._paths() if name.startswith(folder and f"{folder}/")]
        if folder and not names:
            return self._refuse(404, "EntryNotFound")
        start = int(self.query.get("cursor", [0])[0])
        stop = start + self.server.page_size
        link = f'<{self.server.url}{route}?recursive=true&cursor={stop}>; rel="next"'
        page = [self._item(name) for name in names[start:stop]]
        return self._json(page, {"Link": link} if stop < len(names) else {})

    def _file(self, name, is_stored):
        hub = self.server
        if hub.gated and not self.is_known and name != "README.md":
            return self._refuse(401, "GatedRepo")
        if name not in self.files:
            return self._refuse(404, "EntryNotFound")
        body, item = self.files[name], self._item(name)
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{item["oid"]}"'}
        if "lfs" in item:
            headers |= {"X-Linked-ETag": f'"{item["lfs"]["oid"]}"', "X-Linked-Size": len(body)}
            if not is_stored:
                home = self.path.partition("/resolve/")[0]
                place = f"{hub.url}{home}/storage/{self.commit}/{quote(name)}"
                return self._answer(302, headers | {"Location": place})
        status, start = 200, 0
        if hub.heeds_ranges and self.headers["Range"]:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            status, start, stop = 206, int(first), min(int(last or len(body)) + 1, len(body))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            body = body[start:stop]
        headers["Content-Length"] = len(body)
        if self.command == "GET":
            hub.downloads.append(name)
            hub.starts.append((name, start))
            body = hub.tamper(name, body)
        return self._answer(status, headers, body)

    def _refuse(self, status, code):
        self._answer(status, {"X-Error-Code": code})

    def _json(self, value, headers=None):
        self._answer(200, headers or {}, json.dumps(value).encode())

    def _answer(self, status, headers, body=b""):
        with suppress(ConnectionError):  # a test has killed the client
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)


def _blob_id(body):
    return hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()
