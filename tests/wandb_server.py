"""A mock of the wandb server on loopback: its GraphQL API, file stream and file uploads."""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class ReceivedRun:
    """What the server has stored of one run."""

    attributes: dict = field(default_factory=dict)
    lines_by_file: dict = field(default_factory=lambda: defaultdict(list))
    exit_codes: list = field(default_factory=list)

    @property
    def history(self):
        return [json.loads(line) for line in self.lines_by_file["wandb-history.jsonl"]]

    @property
    def summary(self):
        return json.loads(["{}", *self.lines_by_file["wandb-summary.json"]][-1])

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.attributes["config"]).items()}


class WandbServer(ThreadingHTTPServer):
    """Stores the runs that it receives in `runs`, by id, and every request in `requests`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.requests = defaultdict(ReceivedRun), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer_query(self, operation, variables):
        match operation:
            case "Viewer" | "GetViewer":
                return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}
            case "UpsertBucket":
                run_id = variables["name"] or variables["id"]
                self.runs[run_id].attributes |= {k: v for k, v in variables.items() if v}
                project = {"name": variables["project"], "entity": {"name": "team"}}
                bucket = {"id": run_id, "name": run_id, "project": project}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "RunResumeStatus":
                return {"model": {"id": "1", "bucket": self._describe_run(variables["name"])}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/upload/{name}"}
                    for name in variables["files"]
                ]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":  # As for content that the server has already.
                return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}}}
        return {}

    def append_lines(self, run_id, message):
        run = self.runs[run_id]
        for name, chunk in message.get("files", {}).items():
            run.lines_by_file[name][chunk["offset"] :] = chunk["content"]
        if message.get("complete"):
            run.exit_codes.append(message["exitcode"])

    def _describe_run(self, run_id):
        if not (run := self.runs.get(run_id)):
            return None
        history = run.lines_by_file["wandb-history.jsonl"]
        return {
            "id": run_id,
            "name": run_id,
            "config": run.attributes["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(history),
            "eventsLineCount": len(run.lines_by_file["wandb-events.jsonl"]),
            "logLineCount": 0,
            "historyTail": json.dumps(history[-1:]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append((self.path, body))
        response = {}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            response = {"data": self.server.answer_query(operation, request.get("variables"))}
        elif self.path.endswith("/file_stream"):
            self.server.append_lines(self.path.split("/")[-2], json.loads(body))
        content = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
