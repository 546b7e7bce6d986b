"""The same desk with one global episode and no seed. Run `python flat_server.py [PORT]`, and set env.use=http."""

# mypy: ignore-errors

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import desk

episode = {}


class RepairDeskHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/reset":
                episode["report"], episode["right"] = desk.pose(request["task_id"], request["difficulty"], None)
                self.reply(200, {"report": episode["report"]})
            elif self.path == "/step":
                # A step leaves the episode as it is, so every answer in a group is scored on the same report.
                self.reply(200, {"reward": float(request["payload"] == episode["right"]), "done": True})
            else:
                self.reply(404, {"error": "There are only /reset and /step."})
        except (KeyError, TypeError, ValueError) as error:
            self.reply(400, {"error": repr(error)})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 7860
    print(f"The repair desk is at http://127.0.0.1:{port}", flush=True)
    HTTPServer(("127.0.0.1", port), RepairDeskHandler).serve_forever()
