"""A Hugging Face Hub on loopback. Each reply has what the named function of huggingface_hub 2.8
reads from it."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER, TOKEN = "ada", "hf_aSecretThatMustNotBeShown"
COMMIT = "c0ffee" + "0" * 34
PART_BYTES = 32 * 1024


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.messages = {}, set(), []
        self.parts, self.large_files, self.user_agents = {}, {}, set()
        self.failing = None  # the name of a route, which then quotes the token in an error
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("create", "/api/repos/create"),
        ("validate", "/api/validate-yaml"),
        ("preupload", "/api/models/{repo}/preupload/main"),
        ("commit", "/api/models/{repo}/commit/main"),
        ("info", "/api/models/{repo}(?:/revision/(?P<revision>.+))?"),
        ("batch", "/{repo}.git/info/lfs/objects/batch"),
        ("store", r"/storage/(?P<oid>\w+)(?:/(?P<part>\d+))?"),
        ("resolve", f"/{{repo}}/resolve/{COMMIT}/(?P<name>.+)"),
    )

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.user_agents.add(self.headers["User-Agent"])
        given = self.headers["Authorization"]
        for route, pattern in self.ROUTES:
            pattern = pattern.format(repo="(?P<repo>[^/]+/[^/]+)")
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                found = match.groupdict()
                # hf_raise_for_status tells these apart by their headers.
                if route == self.server.failing:
                    return self.reply({"error": f"Cannot serve {given}"}, 400)
                needs_token = self.command == "POST" and route != "store"
                if (given or needs_token) and given != f"Bearer {TOKEN}":
                    message = "Invalid credentials in Authorization header"
                    return self.reply({}, 401, {"X-Error-Message": message})
                visible = self.server.repositories.keys() - (
                    set() if given else self.server.private
                )
                if "repo" in found and found["repo"] not in visible:
                    return self.reply({}, 404 if given else 401, {"X-Error-Code": "RepoNotFound"})
                return getattr(self, route)(**found)
        self.reply({"error": f"The mock has no {self.path}"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def create(self):  # HfApi.create_repo
        asked = json.loads(self.body)
        repo = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != USER:
            return self.reply({"error": "You may not create a model there"}, 403)
        exists = repo in self.server.repositories
        if not exists and asked.get("visibility") == "private":
            self.server.private.add(repo)
        self.server.repositories.setdefault(repo, {".gitattributes": b"*.pt filter=lfs\n"})
        self.reply({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def validate(self):  # HfApi._validate_yaml
        self.reply({"errors": [], "warnings": []})

    def info(self, repo, revision):  # HfApi.model_info
        if revision not in (None, "main", COMMIT):
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name} for name in self.server.repositories[repo]]
        private = repo in self.server.private
        self.reply({"id": repo, "sha": COMMIT, "private": private, "siblings": siblings})

    def preupload(self, repo):  # _commit_api._fetch_upload_modes
        def mode(name):
            return "lfs" if name.endswith((".pt", ".onnx")) or "tfevents" in name else "regular"

        names = [each["path"] for each in json.loads(self.body)["files"]]
        files = [{"path": name, "uploadMode": mode(name), "shouldIgnore": False} for name in names]
        self.reply({"files": files})

    def batch(self, repo):  # lfs.post_lfs_batch_info and lfs.lfs_upload
        objects = json.loads(self.body)["objects"]
        for each in (each for each in objects if each["oid"] not in self.server.large_files):
            upload = {"href": f"{self.server.url}/storage/{each['oid']}"}
            if (count := -(-each["size"] // PART_BYTES)) > 1:
                parts = {f"{n:05}": f"{upload['href']}/{n}" for n in range(1, count + 1)}
                upload["header"] = {"chunk_size": str(PART_BYTES), **parts}
            each["actions"] = {"upload": upload}
        self.reply({"objects": objects})

    def store(self, oid, part):  # lfs._upload_single_part and lfs._upload_multi_part
        contents, parts = self.body, self.server.parts
        if part:
            parts[f"{oid}-{part}"] = contents
            return self.reply(b"", headers={"ETag": f"{oid}-{part}"})
        if self.command == "POST":
            contents = b"".join(parts[each["etag"]] for each in json.loads(contents)["parts"])
        self.server.large_files[hashlib.sha256(contents).hexdigest()] = contents
        self.reply(b"")

    def commit(self, repo):  # _commit_api._prepare_commit_payload and _send_commit
        files = self.server.repositories[repo]
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                self.server.messages.append(value["summary"])
            elif kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                del files[value["path"]]
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

    def resolve(self, repo, name):  # file_download.get_hf_file_metadata and http_get
        contents = self.server.repositories[repo][name]
        etag = f'"{hashlib.sha256(contents).hexdigest()}"'
        self.reply(contents, headers={"X-Repo-Commit": COMMIT, "ETag": etag})
