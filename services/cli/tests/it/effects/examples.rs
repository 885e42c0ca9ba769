//! The folder `examples`, as it stands.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use testkit::{
    Direction, Proxy, StandIn, eventually,
    local::{Daemon, Signal, free_port},
    tools,
};

use crate::rig::{stripe::*, *};

struct Example {
    rig: Rig,
    all: Service,
}

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name)
}

impl Example {
    /// Runs it on the rig's servers, with `url` in place of its destination's.
    async fn start(folder: &Path, url: &str) -> Self {
        let mut rig = Rig::unconfigured().await;
        for file in fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).filter(|path| path.is_file()) {
            fs::copy(&file, rig.folder.path().join(file.file_name().unwrap())).unwrap();
        }
        rig.sql(&fs::read_to_string(folder.join("schema.sql")).unwrap_or_default()).await;
        let secrets = [
            ("WEBHOOK_SECRET", SECRET),
            ("API_TOKEN", TOKEN),
            ("API_URL", url),
            ("API_AUTHORIZATION", "Bearer sk"),
            ("FORWARD_SECRET", FORWARD_SECRET),
        ];
        rig.env = secrets.map(|(name, value)| (name, value.to_owned())).into();
        let text =
            (fs::read_to_string(folder.join("hooklatch.toml")).unwrap().replace("environment = \"development\"", ""))
                .replace("http://127.0.0.1:3000", url)
                .replace(":8082", ":0")
                .replace("kind = \"email\"", "kind = 'email'\nsmtp.url.env = 'SMTP_URL'");
        rig.migrate(&[&text]).await;
        Self { all: rig.serve("all").await, rig }
    }

    /// Sends `event.json` as a new event, `times` over.
    async fn send(&self, source: &str, times: usize) {
        for _ in 0..times {
            self.rig
                .succeed(&format!(
                    "send --source {source} --fresh event.json --url http://{}",
                    self.all.address("ingress")
                ))
                .await;
        }
    }

    async fn deliver(&self, mut event: Value) {
        event["livemode"] = json!(false);
        self.all.deliver(event).await;
    }
}

const FORWARD_SECRET: &str = "whsec_ZXhhbXBsZS1mb3J3YXJkLXNlY3JldA==";

#[tokio::test]
async fn saas_billing() {
    let example = Example::start(&folder("saas-billing"), "").await;
    example.send("billing", 2).await;
    example.deliver(subscription("evt_1", "created", now(), "cus_example/sub", "active")).await;
    let session = json!({ "mode": "subscription", "customer": "cus_example", "client_reference_id": "user_7" });
    example.deliver(event("evt_2", "checkout.session.completed", now(), session)).await;
    example.rig.settle(&["access", "contacts", "mail"]).await;

    assert_eq!(example.all.features("billing", "user_7").await, ["pro"]);
    assert_eq!(example.rig.sql("select fields ->> 'email' from @contacts.records").await, ["customer@example.com"]);
    eventually(["Welcome", "Your receipt"], async || example.rig.subjects().await).await;
    let mails = Vec::from_iter(example.rig.mailpit.messages().await.unwrap().into_iter().map(|mail| mail.snippet));
    assert_contains(&mails.concat(), &["Hello there, We received 15.00 USD", "Your account number is"]);

    // Both failed four days ago, and one has been paid since.
    for invoice in ["in_example", "in_unpaid"] {
        let invoice = json!({ "id": invoice, "customer_email": "a@example.com", "amount_due": 1, "currency": "usd" });
        example
            .deliver(event(&format!("evt_{}", invoice["id"]), "invoice.payment_failed", now() - 4 * 86_400, invoice))
            .await;
    }
    example.rig.settle(&["mail"]).await;
    assert_eq!(example.rig.subjects().await, ["Welcome", "Your payment failed", "Your receipt"]);
}

#[tokio::test]
async fn shopify_orders() {
    let warehouse = StandIn::accepting().await;
    let example = Example::start(&folder("shopify-orders"), &warehouse.url).await;
    example.send("shop", 2).await;
    example.rig.settle(&["orders"]).await;
    let order = "select id, total, updated_at, lines -> 0 ->> 'sku' from orders";
    assert_eq!(example.rig.sql(order).await, ["9007199254740993|19.99|2026-09-21 14:13:20+00|MUG"]);

    let url = example.all.address("ingress");
    for _ in 0..2 {
        example
            .rig
            .succeed(&format!(
                "send --source shop --fresh -H X-Shopify-Topic:orders/paid event.json --url http://{url}"
            ))
            .await;
    }
    example.rig.settle(&["shipping"]).await;
    let mut lines = Vec::from_iter(warehouse.requests().iter().map(|request| request.json()["sku"].to_string()));
    lines.sort();
    assert_eq!(lines, [r#""MUG""#, r#""TEA""#]);

    example
        .rig
        .succeed(&format!("send --source shop -H X-Shopify-Topic:orders/delete event.json --url http://{url}"))
        .await;
    example.send("shop", 1).await;
    example.rig.settle(&["orders"]).await;
    assert_eq!(example.rig.sql(order).await, [""; 0]);
}

#[tokio::test]
async fn case_26_credit_balance() {
    let example = Example::start(&folder("credit-balance"), "").await;
    let session = |invoice| json!({ "id": "cs_1", "invoice": invoice, "customer": "cus_example", "amount_total": 1500, "payment_status": "paid" });
    example.deliver(event("evt_1", "checkout.session.completed", now(), session(Some("in_example")))).await;
    example.send("billing", 1).await;
    example.rig.settle(&["credits"]).await;
    assert_eq!(example.rig.sql("select credits from accounts").await, ["1500"]);

    example.deliver(event("evt_2", "checkout.session.completed", now(), session(None))).await;
    example.rig.await_sql("select credits from accounts", &["3000"]).await;
}

#[tokio::test]
async fn refund() {
    let api = StandIn::start(async |_| r#"{"id": "re_1", "status": "succeeded"}"#).await;
    let network = Proxy::start(api.port).await;
    network.hold(Direction::ToClient, "re_1");
    let example = Example::start(&folder("refund"), &format!("http://127.0.0.1:{}", network.port)).await;
    example.send("billing", 2).await;
    network.holding().await;
    network.cut();
    example.rig.await_sql("select state, destination_id from @refunds.actions", &["done|re_1"]).await;

    assert_eq!((api.requests().len(), api.deduplicated()), (2, vec!["charge=ch_example&reason=fraudulent".to_owned()]));
    assert_eq!(
        (api.requests()[0].line.as_str(), api.requests()[0].header("authorization")),
        ("POST /v1/refunds", "Bearer sk")
    );
}

#[tokio::test]
async fn analytics() {
    let api = StandIn::accepting().await;
    let example = Example::start(&folder("analytics"), &api.url).await;
    example.send("billing", 2).await;
    example.rig.settle(&["analytics"]).await;
    let events = Vec::from_iter(
        api.requests().iter().map(|request| [request.json()["insert_id"].clone(), request.json()["cents"].clone()]),
    );
    assert_eq!(events, [[json!("paid-in_example"), json!(1500)]]);
}

/// Runs the effect in `folder` as a process of its own, beside the stock services.
async fn run_external(folder: &Path, name: &str, program: &Path) {
    let api = StandIn::accepting().await;
    let example = Example::start(folder, &api.url).await;
    let command = |line| example.rig.program(program, line);
    for (line, expected) in
        [("check", "valid"), ("plan --source billing event.json", "was paid"), ("migrate", "up to date")]
    {
        assert_contains(&run(command(line)).await.1, &[expected]);
    }
    let _effect = example.rig.start(command("serve")).await;
    example.send("billing", 2).await;
    example.rig.settle(&[name]).await;
    assert_eq!(
        Vec::from_iter(api.requests().into_iter().map(|request| request.body)),
        ["Invoice in_example was paid."]
    );
}

#[tokio::test]
#[ignore = "it builds a crate, so `make test-all` runs it"]
async fn a_generated_effect_builds_passes_its_test_and_runs() {
    let parent = tempfile::tempdir().unwrap();
    let mut generate = Command::new(HOOKLATCH);
    generate.args(["new-effect", "shipping"]).current_dir(parent.path());
    assert!(run(generate).await.0);

    // Into this workspace's target folder, where most of its dependencies are built already.
    let (folder, target) = (parent.path().join("shipping"), Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    for line in ["fmt --check", "test", "build --all-targets"] {
        let mut cargo = Command::new("cargo");
        cargo.args(line.split(' ')).current_dir(&folder).env("CARGO_TARGET_DIR", target);
        let (succeeded, text) = run(cargo).await;
        assert!(
            succeeded && (line != "test" || text.contains("1 passed")),
            "{}",
            text.replace("test result", "result")
        );
    }
    run_external(&folder, "shipping", &target.join("debug/shipping")).await;
}

#[tokio::test]
#[ignore = "it needs Python, so `make test-all` runs it"]
async fn python_receiver_verifies_with_the_official_library() {
    let (port, folder) = (free_port(), folder("python-receiver"));
    let network = Proxy::start(port).await;
    let example = Example::start(&folder, &format!("http://127.0.0.1:{}", network.port)).await;
    let receiver = async |secret| {
        let mut python = Command::new(tools().0.join("python/bin/python"));
        python
            .arg("receiver.py")
            .arg(port.to_string())
            .env("FORWARD_SECRET", secret)
            .current_dir(example.rig.folder.path());
        let mut daemon = Daemon::new(python, &example.rig.folder.path().join("receiver.log"), Signal::SIGKILL);
        daemon.start_until("listening").await.unwrap();
        daemon
    };
    let wrong = receiver("whsec_b3RoZXI=").await;
    example.send("billing", 1).await;
    example.all.reports("answers 401").await;
    drop(wrong);

    network.hold(Direction::ToClient, "204");
    let right = receiver(FORWARD_SECRET).await;
    network.holding().await;
    network.cut();
    example.rig.await_sql("select state from @app.actions", &["done"]).await;
    assert_eq!(["handled invoice.paid", "repeated invoice.paid"].map(|line| right.log().matches(line).count()), [1, 1]);
}
