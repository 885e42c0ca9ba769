"""Helm against a real API server, with the containers running as local processes."""

import hashlib
import hmac
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import CHART, HOOKLATCH, ROOT, SAMPLES, TOOLS, Process, free_port, http, render, run, sample, wait_for

WAIT = ["--wait", "--timeout=90s"]


def send_invoice(node, secret, number, livemode):
    """Posts an event as Stripe would, and gives the status."""
    invoice = {"id": f"in_{number}", "customer": "cus_1", "customer_email": f"{number}@example.com"}
    now = int(time.time())
    event = {"id": f"evt_{number}", "type": "invoice.paid", "created": now, "livemode": livemode}
    body = json.dumps(event | {"data": {"object": invoice | {"amount_paid": 1500, "currency": "usd"}}})
    digest = hmac.new(secret.encode(), f"{now}.{body}".encode(), hashlib.sha256).hexdigest()
    headers = {"Stripe-Signature": f"t={now},v1={digest}", "Content-Type": "application/json"}
    return http(node.url("ingress", 8080) + "/hooks/billing", body.encode(), headers)[0]


def mail_for(mailbox, number):
    def search():
        return json.loads(http(f"{mailbox}/api/v1/search?query=to:{number}@example.com")[1])["messages"]

    (message,) = wait_for(f"email {number}", search)
    return json.loads(http(f"{mailbox}/api/v1/message/{message['ID']}")[1])


@pytest.fixture
def mailpit(tmp_path):
    web, smtp = (f"127.0.0.1:{free_port()}" for _ in range(2))
    options = ["--listen", web, "--smtp", smtp, "--disable-version-check", "--smtp-disable-rdns"]
    with Process([TOOLS / "mailpit", *options], tmp_path / "mailpit.log"):
        wait_for("Mailpit", lambda: http(f"http://{web}/readyz")[0] == 200)
        yield f"http://{web}", f"smtp://{smtp}"


@pytest.fixture
def warehouse():
    """The external effect's destination: its URL, and the bodies that it got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/notes", bodies
        server.shutdown()


def test_a_trial_works_from_one_command(namespace, node):
    notes = namespace.helm("install", "hooklatch", CHART, "--set=trial.enabled=true,fetcher.replicas=1", *WAIT).stdout
    assert "http://127.0.0.1:8080/hooks/billing" in notes

    namespace.helm("test", "hooklatch")
    mailbox = node.url("trial-mailpit", 8025)
    (message,) = json.loads(http(mailbox + "/api/v1/messages")[1])["messages"]
    assert message["Snippet"] == "We received 15.00 USD."

    # What the notes say to run in admin's pod.
    assert "-- hooklatch status" in notes
    assert "mail" in run(HOOKLATCH, "status", env=node.processes["hooklatch-admin"].env).stdout

    # An upgrade migrates by hook, and leaves the secrets and the servers alone.
    secret, before = namespace.secret("hooklatch-trial-webhook")["WEBHOOK_SECRET"], len(node.history)
    namespace.helm("upgrade", "hooklatch", CHART, "--reuse-values", *WAIT)
    assert node.history[before:] == [("hooklatch-migrate", "migrate")]
    assert namespace.secret("hooklatch-trial-webhook") == {"WEBHOOK_SECRET": secret}

    assert send_invoice(node, "wrong", 1001, livemode=False) == 401
    assert send_invoice(node, secret, 1001, livemode=False) == 200
    mail_for(mailbox, 1001)
    assert_named_metrics_are_scraped(namespace, node)
    traced = node.url("trial-jaeger", 16686) + "/api/v3/services"
    wait_for("spans", lambda: all(name in http(traced)[1] for name in ("ingress", "inbox", "contacts", "mail")))

    namespace.helm("rollback", "hooklatch", "1", *WAIT)
    assert send_invoice(node, secret, 1002, livemode=False) == 200
    mail_for(mailbox, 1002)

    # `helm test` can fail. It would wait a minute for a service that is down, so this breaks its webhook instead.
    wrong = {"stringData": {"WEBHOOK_SECRET": "wrong"}}
    namespace.cluster.call(namespace.path("secrets", "hooklatch-trial-webhook"), wrong, "PATCH")
    assert namespace.helm("test", "hooklatch", check=False).returncode != 0
    assert "401" in node.processes["hooklatch-test"].log.read_text()


def assert_named_metrics_are_scraped(namespace, node):
    scaler = render(sample("kafka"))["ScaledObject", "hooklatch-effect-shipping"]
    texts = [(CHART / "files" / file).read_text() for file in ("alerts.yaml", "dashboard.json")] + [json.dumps(scaler)]
    # After a colon, the name is a recording rule's.
    named = set(re.findall(r"(?<!:)\bhooklatch_\w+", " ".join(texts)))
    assert len(named) >= 14
    monitors = [
        f"http://{node.address(name)}:{port['port']}/metrics"
        for name, service in namespace.list("services").items()
        for port in service["spec"]["ports"]
        if port["name"] == "monitor"
    ]
    missing = set(named)

    def scrape():
        text = "\n".join(http(monitor)[1] for monitor in monitors)
        missing.difference_update(re.findall(r"^\w+", text, re.MULTILINE))
        return not missing and text

    scraped = wait_for(missing, scrape, seconds=20)
    for label in ('state="unknown"', 'state="held"', 'state="dead"', 'state="pending"', 'consumer="effect-mail"'):
        assert label in scraped
    assert 'reason="signature_mismatch"' in scraped


def test_production_installs_upgrades_and_rolls_back(namespace, node, servers, mailpit, warehouse, tmp_path):
    postgres, (mailbox, smtp), (warehouse_url, notes) = servers.postgres, mailpit, warehouse
    for role in ("hooklatch_owner", "hooklatch_app", "crm"):
        postgres.sql(f"create role {role} login password '{role}';")
    postgres.sql("create database shop; create database crm owner crm;")
    (grants,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    postgres.sql("\\connect shop\n" + grants)

    app = postgres.url("hooklatch_app", "shop")
    namespace.add_secret("stream", STREAM_URL=servers.nats)
    namespace.add_secret("database", DATABASE_URL=app)
    namespace.add_secret("database-owner", DATABASE_URL=postgres.url("hooklatch_owner", "shop"))
    namespace.add_secret("crm-database", CRM_DATABASE_URL=postgres.url("crm", "crm"))
    namespace.add_secret("stripe", STRIPE_WEBHOOK_SECRET="whsec_test")
    namespace.add_secret("admin", ADMIN_TOKEN="a" * 32)
    namespace.add_secret("access", token="b" * 32)
    namespace.add_secret("smtp", SMTP_URL=smtp)

    namespace.helm("install", "hooklatch", CHART, sample("production"), *WAIT)
    assert node.history[0] == ("hooklatch-migrate", "migrate")
    namespace.helm("test", "hooklatch")
    assert send_invoice(node, "whsec_test", 1, livemode=True) == 200
    assert "<b>15.00 USD</b>" in mail_for(mailbox, 1)["HTML"]
    records = "select fields->>'email' from hooklatch_effect_contacts.records;"
    wait_for("the CRM record", lambda: postgres.sql(records, postgres.url("crm", "crm")) == "1@example.com\n")
    access = node.url("effect-access", 8082) + "/v1/entitlements/billing/cus_1"
    assert http(access, headers={"Authorization": "Bearer " + "b" * 32})[0] == 200
    assert "contacts" in run(HOOKLATCH, "status", env=node.processes["hooklatch-admin"].env).stdout
    assert "must be owner" in postgres.sql("drop table hooklatch_inbox.keys cascade;", app, check=False)

    # A change that the migration refuses never reaches the pods.
    upgrade, before = ["upgrade", "hooklatch", CHART, sample("production"), *WAIT], len(node.history)
    config = namespace.list("configmaps")["hooklatch-config"]
    assert namespace.helm(*upgrade, "--set=config.environment=renamed", check=False).returncode != 0
    assert "environment_was" in node.processes["hooklatch-migrate"].log.read_text()
    assert node.history[before:] == [("hooklatch-migrate", "migrate")]
    assert namespace.list("configmaps")["hooklatch-config"] == config

    # A changed template, and a new effect with its own image.
    rule = {"name": "paid", "source": "billing", "types": ["invoice.paid"], "once_per": "body.data.object.id"}
    config = {"kind": "external", "url": warehouse_url, "rules": [rule | {"text": "Ship {{ body.data.object.id }}"}]}
    shipping = {"image": {"repository": "shipping", "tag": "0.1.0"}, "config": config}
    (tmp_path / "values.json").write_text(json.dumps({"effects": {"shipping": shipping}}))
    (tmp_path / "receipt.html").write_text("<p>Thank you.</p>")
    before = len(node.history)
    namespace.helm(
        *upgrade, f"--values={tmp_path}/values.json", rf"--set-file=files.receipt\.html={tmp_path}/receipt.html"
    )
    assert node.history[before : before + 2] == [("hooklatch-migrate", step) for step in ("migrate", "effect-shipping")]
    # An event's time has whole seconds, and a new effect skips those from before it was added.
    added = int(time.time())
    wait_for("the next second", lambda: int(time.time()) > added)
    assert send_invoice(node, "whsec_test", 2, livemode=True) == 200
    assert "Thank you." in mail_for(mailbox, 2)["HTML"]
    wait_for("the external effect", lambda: "Ship in_2" in notes)

    before = len(node.history)
    namespace.helm("rollback", "hooklatch", "1", *WAIT)
    assert node.history[before] == ("hooklatch-migrate", "migrate")
    assert "hooklatch-effect-shipping" not in namespace.list("deployments")
    assert send_invoice(node, "whsec_test", 3, livemode=True) == 200
    assert "<b>15.00 USD</b>" in mail_for(mailbox, 3)["HTML"]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_object_and_pod_is_admitted(namespace, name):
    namespace.helm("install", "hooklatch", CHART, sample(name), "--set=networkPolicy.enabled=true", "--no-hooks")

    # Only pods are refused outright, and only when asked does the server refuse a field that it does not know.
    pods = namespace.path("pods") + "?dryRun=All&fieldValidation=Strict"
    objects = [item for (kind, _), item in render(sample(name)).items() if kind in ("Deployment", "Job", "Pod")]
    assert len(objects) >= 6
    for item in objects:
        spec = item["spec"].get("template", item)["spec"]
        namespace.cluster.call(pods, {"metadata": {"name": "probe"}, "spec": spec})


def test_a_pod_that_is_not_restricted_would_be_noticed(namespace):
    as_root = "--set=inbox.podSecurityContext.runAsUser=0"
    result = namespace.helm("install", "hooklatch", CHART, sample("production"), as_root, "--no-hooks", check=False)
    assert "warning" in result.stdout.lower()
    assert "would violate PodSecurity" in result.stdout
