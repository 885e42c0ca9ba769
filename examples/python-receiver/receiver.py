"""An effect in Python: FORWARD_SECRET=whsec_... python receiver.py PORT"""

import os
import sqlite3
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(os.environ["FORWARD_SECRET"])
database = sqlite3.connect("receiver.db")
database.executescript("""
    create table if not exists seen (webhook_id text primary key);
    create table if not exists events (id text, type text);
""")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            event = webhook.verify(body, dict(self.headers))
        except WebhookVerificationError:
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return

        # The key and the work commit together, which is what `deduplicates = true` promises.
        with database:
            key = self.headers["webhook-id"]
            is_new = database.execute("insert or ignore into seen values (?)", [key]).rowcount == 1
            if is_new:
                database.execute("insert into events values (?, ?)", [event["id"], event["type"]])
        print("handled" if is_new else "repeated", event["type"], flush=True)
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()


server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening", flush=True)
server.serve_forever()
