//! Whatever arrives, through the running system.

use std::{fs, io::Write};

use base64::prelude::*;
use flate2::{Compression, write::GzEncoder};
use futures_util::future::join_all;
use rand::distr::{Alphanumeric, SampleString};
use ring::hmac;
use serde_json::{Value, json};
use testkit::local::{Daemon, Signal, free_port};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::rig::{stripe::*, *};

/// A source named `hook`, and an email for each of its events.
fn notices(source: &str) -> String {
    let effect = &MAIL[..MAIL.find("[[").unwrap()];
    format!(
        "[sources.hook]\nsecrets = ['secret']\n{source}\n{effect}\n[[effects.mail.rules]]\nname = 'notice'\nsource = 'hook'\n\
         types = ['*']\nonce_per = 'event.id'\nto = 'a@example.com'\nsubject = '{{{{ event.object_id }}}}'\ntext = '.'"
    )
}

fn mac(message: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"secret"), message.as_bytes())
}

const COUNTS: &str = "select deliveries, duplicates, changed from @inbox.event_counts order by received_at, event_id";

#[tokio::test]
async fn case_15_and_31_a_paddle_replay_is_a_new_delivery_of_the_same_event() {
    let rig = Rig::new(&[&notices("provider = 'paddle'")]).await;
    let all = rig.serve("all").await;
    for notification in ["ntf_1", "ntf_2"] {
        let body = json!({ "event_id": "evt_1", "event_type": "x", "notification_id": notification, "data": { "id": "sub_1" } }).to_string();
        // Paddle's SDKs would refuse it after five seconds.
        let time = now() - 7;
        let signature = format!("ts={time};h1={}", hex::encode(mac(&format!("{time}:{body}"))));
        assert_eq!(answer(all.request("hook").header("paddle-signature", signature).body(body)).await.0, 200);
    }
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.sql("select provider_delivery_id from @inbox.deliveries order by 1").await, ["ntf_1", "ntf_2"]);
    assert_eq!(rig.sql(COUNTS).await, ["2|1|0"]);
    assert_eq!(rig.subjects().await, ["sub_1"]);
}

/// The lines of the recipe in `docs/providers.md` that follows `heading`, without its table's name and secrets.
fn recipe(heading: &str) -> String {
    let docs = include_str!("../../../../docs/providers.md");
    let block = docs.split(heading).nth(1).unwrap().split("```").nth(1).unwrap();
    Vec::from_iter(block.lines().skip(2).filter(|line| !line.starts_with("secrets"))).join("\n")
}

async fn post_hmac(all: &Service, delivery: &str, body: Value) {
    let request = all.request("hook").header("x-signature", hex::encode(mac(&body.to_string())));
    assert_eq!(answer(request.header("waiver-delivery-id", delivery).body(body.to_string())).await.0, 200);
}

#[tokio::test]
async fn case_15_a_waiver_replay_is_a_new_delivery_of_the_same_event() {
    let rig = Rig::new(&[&notices(&recipe("### A new delivery ID"))]).await;
    let all = rig.serve("all").await;
    for delivery in ["d1", "d2"] {
        post_hmac(&all, delivery, json!({ "id": "e1", "type": "waiver.signed", "waiver": { "id": "w1" } })).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(
        rig.sql("select provider_delivery_id, verdict from @inbox.deliveries order by 1").await,
        ["d1|first", "d2|duplicate"]
    );
    assert_eq!(rig.subjects().await, ["w1"]);
}

#[tokio::test]
async fn case_32_a_sender_whose_id_changes_is_keyed_by_its_fields() {
    let source = recipe("### An event ID that changes");
    let rig = Rig::new(&[&notices(&source)]).await;
    let all = rig.serve("all").await;
    let time = now();
    let event = |id, kind| json!({ "sg_event_id": id, "sg_message_id": "m1", "email": "a@example.com", "event": kind, "timestamp": time });
    post_hmac(&all, "", json!([event("a", "delivered")])).await;
    post_hmac(&all, "", json!([event("b", "delivered"), event("c", "open")])).await;
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.sql(COUNTS).await, ["2|1|0", "1|0|0"]);
    assert_eq!(rig.subjects().await, ["m1", "m1"]);

    rig.configure(&[&notices(&source.replace("body.email, ", ""))]);
    assert_contains(&rig.fail("migrate").await, &["another `identity.event_id`"]);
}

#[tokio::test]
async fn case_16_and_28_a_mixed_batch_behind_a_proxy() {
    let rig = Rig::new(&[&notices("provider = 'hubspot'\npublic_url = 'https://hooks.example.com/hubspot'")]).await;
    let all = rig.serve("all").await;
    let post = async |signed_for: &str, batch: Value| {
        let time = (now() * 1000).to_string();
        let request = (all.request("hook").body(batch.to_string()))
            .header("x-hubspot-signature-v3", BASE64_STANDARD.encode(mac(&format!("POST{signed_for}{batch}{time}"))))
            .header("x-hubspot-request-timestamp", time)
            .header("x-forwarded-host", "proxy.internal")
            .header("x-forwarded-proto", "http");
        answer(request).await.0
    };
    let event = |object, attempt| json!({ "eventId": 1, "portalId": 5, "subscriptionType": "x", "objectId": object, "attemptNumber": attempt });
    assert_eq!(post("http://proxy.internal/hooks/hook", json!([event(9, 0)])).await, 401);
    assert_eq!(post("https://hooks.example.com/hubspot", json!([event(1, 0)])).await, 200);
    assert_eq!(
        post("https://hooks.example.com/hubspot", json!([event(1, 1), { "objectId": 3 }, event(2, 0), "junk"])).await,
        200
    );
    rig.settle(&["inbox", "mail"]).await;

    assert_eq!(rig.subjects().await, ["1", "2"]);
    assert_eq!(rig.sql("select reason from @inbox.quarantine").await, ["the event has no ID"; 2]);
    assert_eq!(rig.sql(COUNTS).await, ["2|1|0", "1|0|0"]);
}

async fn post_bytes(all: &Service, signed: &[u8], sent: Vec<u8>, encoding: &str) -> u16 {
    let request = all.request("billing").header("stripe-signature", signature(SECRET, now(), signed));
    answer(
        request
            .header("content-type", "application/json; charset=UTF-8")
            .header("content-encoding", encoding)
            .body(sent),
    )
    .await
    .0
}

#[tokio::test]
async fn case_27_awkward_bytes_are_processed_or_kept_and_block_nothing() {
    let rig = Rig::new(&[BILLING, ACCESS, CONTACTS]).await;
    let ingress = rig.serve("ingress").await;
    let long = Alphanumeric.sample_string(&mut rand::rng(), 20_000);
    let update =
        |id: &str, name: &str, email: &str| customer(id, now(), name, "EMAIL").to_string().replace("\"EMAIL\"", email);
    for body in [
        update("evt_\0", "nul_\0", r#""a\u0000b""#),
        update("evt_2", "surrogate", r#""a\ud83d""#),
        format!("\u{feff}{}", update("evt_3", "bom", "\"b\"")),
        update("evt_4", "digits", "[9007199254740993, 123456789012345678901234567890]"),
        update(&format!("{long}1"), &format!("{long}1"), "\"long\""),
        update(&format!("{long}2"), &format!("{long}2"), "\"long\""),
        subscription("evt_5", "created", now(), &format!("\0{long}/\0"), "active").to_string(),
    ] {
        ingress.deliver(body).await;
    }
    let latin1 = b"{\"id\":\"evt_6\",\"name\":\"\xe9\"}";
    assert_eq!(post_bytes(&ingress, latin1, latin1.to_vec(), "identity").await, 200);
    ingress.deliver(update("evt_7", "normal", "\"c\"")).await;
    let _all = rig.serve("all").await;
    rig.settle(&["inbox", "access", "contacts"]).await;

    let records = "select fields ->> 'email' from @contacts.records order by fields ->> 'email' collate \"C\"";
    let digits = r#"[9007199254740993, "123456789012345678901234567890"]"#;
    assert_eq!(rig.sql(records).await, [digits, "a\u{fffd}b", "a\u{fffd}\u{fffd}\u{fffd}", "b", "c", "long", "long"]);
    assert_eq!(rig.sql("select state from @access.actions").await, ["done"]);
    assert_eq!(rig.sql("select reason from @inbox.quarantine").await, ["the body is not UTF-8 at byte 22"]);
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn padded(number: usize, padding: String) -> Vec<u8> {
    invoice_paid(&format!("evt_{number}"), &format!("in_{number}")).to_string().replace("cus_1", &padding).into()
}

#[tokio::test]
async fn case_29_gzip_is_accepted_and_bounded() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    let (first, second) = (padded(1, String::new()), padded(2, "x".repeat(1 << 20)));
    assert_eq!(post_bytes(&all, &gzip(&first), gzip(&first), "gzip").await, 200, "signed as sent");
    assert_eq!(post_bytes(&all, &second, gzip(&second), "GZIP").await, 200, "signed before it was compressed");
    assert_eq!(post_bytes(&all, b"other", gzip(&first), "gzip").await, 401);

    // It would inflate to a gibibyte.
    let bomb = gzip(&vec![b' '; 4 << 20]).repeat(256);
    assert_eq!(post_bytes(&all, &bomb, bomb.clone(), "gzip").await, 413);
    assert_eq!(post_bytes(&all, b"junk", b"junk".to_vec(), "gzip").await, 200);
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
    assert_eq!(rig.sql("select count(*) from @inbox.quarantine").await, ["1"]);
}

/// Text that compresses about as badly as JSON can.
fn noise(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length.min(3 << 20)).repeat(length.div_ceil(3 << 20))
}

#[tokio::test]
async fn case_30_whatever_size_gets_200_is_processed() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    for (number, size) in [150_000, 2_000_000, 24_000_000].into_iter().enumerate() {
        let body = padded(number, noise(size));
        // A busy machine may miss the broker's deadline, and the provider then sends again.
        testkit::eventually(200, async || post_bytes(&all, &body, body.clone(), "identity").await).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_0", "Receipt in_1", "Receipt in_2"]);
}

#[tokio::test]
async fn case_30_what_the_broker_cannot_take_is_refused_counted_and_harms_no_other() {
    let rig = Rig::with_broker(async |folder| Broker::nats(folder, "max_payload: 1MB").await).await;
    rig.migrate(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    let bodies = [noise(150_000), noise(2_000_000), "x".repeat(2_000_000)]
        .into_iter()
        .enumerate()
        .map(|(number, padding)| padded(number, padding));
    assert_eq!(
        join_all(bodies.map(async |body| post_bytes(&all, &body, body.clone(), "identity").await)).await,
        [200, 413, 200]
    );
    rig.settle(&["mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_0", "Receipt in_2"]);
    assert_contains(&all.monitor("metrics").await.1, &[r#"reason="too_large_for_broker"} 1"#]);
    assert_contains(&all.daemon.log(), &["exceeds the broker's limit"]);
}

#[tokio::test]
async fn case_40_a_test_event_at_a_live_endpoint_grants_and_sends_nothing() {
    let rig = Rig::new(&[BILLING, ACCESS, MAIL]).await;
    let all = rig.serve("all").await;
    for mut event in [invoice_paid("evt_1", "in_1"), subscription("evt_2", "created", now(), "cus_1/sub_1", "active")] {
        event["livemode"] = json!(false);
        all.deliver(event).await;
    }
    rig.settle(&["inbox", "access", "mail"]).await;
    assert!(rig.subjects().await.is_empty() && all.features("billing", "cus_1").await.is_empty());
    assert_eq!(rig.sql("select event_id from @inbox.quarantine order by 1").await, ["evt_1", "evt_2"]);
}

/// Sends raw bytes, and gives the connection.
async fn dial(ingress: &Service, text: &str) -> TcpStream {
    let mut connection = TcpStream::connect(ingress.address("ingress")).await.unwrap();
    connection.write_all(text.as_bytes()).await.unwrap();
    connection
}

/// All that the server says before it closes the connection.
async fn rest(mut connection: TcpStream) -> String {
    let mut text = String::new();
    let _ = connection.read_to_string(&mut text).await;
    text
}

#[tokio::test]
async fn chunked_bodies_are_read_and_stalled_clients_time_out() {
    let rig = Rig::new(&["ingress.read_timeout = '1s'", BILLING, "max_body = '1 KiB'", MAIL]).await;
    let (all, body) = (rig.serve("all").await, invoice_paid("evt_1", "in_1").to_string());
    let head = format!(
        "POST /hooks/billing HTTP/1.1\r\nhost: x\r\nconnection: close\r\ntransfer-encoding: chunked\r\nstripe-signature: {}\r\n\r\n",
        signature(SECRET, now(), body.as_bytes())
    );
    let chunks = |text: &str| {
        String::from_iter(
            text.as_bytes()
                .chunks(7)
                .map(|chunk| format!("{:x}\r\n{}\r\n", chunk.len(), str::from_utf8(chunk).unwrap())),
        )
    };
    let talk = async |text: String| rest(dial(&all, &text).await).await.chars().take(12).collect::<String>();
    let talks = [
        format!("{head}{}0\r\n\r\n", chunks(&body)),
        format!("{head}{}0\r\n\r\n", chunks(&" ".repeat(2000))),
        format!("{head}{}", chunks(&body)),
        "POST /hooks/billing HTTP/1.1\r\nhost".into(),
        String::new(),
    ];
    assert_eq!(join_all(talks.map(talk)).await, ["HTTP/1.1 200", "HTTP/1.1 413", "HTTP/1.1 408", "", ""]);
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn a_flood_of_unsigned_requests_neither_fills_the_log_nor_starves_signed_ones() {
    let limits = "ingress.max_connections = 40\ningress.max_in_flight = '5 MiB'\ningress.read_timeout = '10m'";
    let rig = Rig::new(&[limits, BILLING]).await;
    let ingress = rig.serve("ingress").await;
    for _ in 0..300 {
        assert_eq!(answer(ingress.request("billing").body("{}")).await.0, 401);
    }
    assert!(ingress.daemon.log().lines().count() < 30);
    assert_contains(&ingress.monitor("metrics").await.1, &[r#"reason="signature_missing"} 300"#]);

    // More stalled strangers than there is room for, and then one that holds all the memory for large bodies.
    let head = "POST /hooks/billing HTTP/1.1\r\nhost: x\r\ncontent-length: 20000000\r\n\r\n";
    let mut strangers = join_all((0..100).map(|_| dial(&ingress, head))).await;
    let mut hog = async || {
        strangers.push(dial(&ingress, &format!("{head}{}", " ".repeat(2_900_000))).await);
        answer(ingress.request("billing").body(" ".repeat(2 << 20))).await.0
    };
    testkit::eventually(503, &mut hog).await;

    let newcomer = testkit::local::http_client().post(format!("http://{}/hooks/billing", ingress.address("ingress")));
    let body = padded(1, "x".repeat(100_000));
    assert_eq!(answer(newcomer.header("stripe-signature", signature(SECRET, now(), &body)).body(body)).await.0, 200);
}

#[tokio::test]
async fn init_and_send_work_for_every_provider() {
    let rig = Rig::unconfigured().await;
    let mut sent = 0;
    for provider in ::providers::names() {
        let config = format!("--config {provider}/hooklatch.toml");
        let advice = rig.succeed(&format!("{config} init --provider {provider}")).await;
        let path = rig.folder.path().join(provider).join("hooklatch.toml");
        let text =
            (fs::read_to_string(&path).unwrap().replace(":8080", &format!(":{}", free_port())).replace(":8082", ":0"))
                .replace("\"development\"", &format!("'{provider}'\ndatabase.prefix = 'p{sent}'"))
                .replace(
                    "# stream.url = \"nats://127.0.0.1:4222\"",
                    "stream.url.env = 'STREAM_URL'\nstream.syncs = true\nstream.max_size = '64 MiB'",
                )
                .replace("# database.url", "database.url")
                .replace("# smtp.url", "smtp.url");
        fs::write(&path, text).unwrap();
        let mut dev = Daemon::new(rig.command(&format!("{config} dev")), &path.with_file_name("log"), Signal::SIGINT);
        dev.start_until("Send an event").await.unwrap();

        // The very line that `init` printed.
        let mut send = std::process::Command::new("sh");
        send.args(["-c", &advice.lines().last().unwrap().replacen("hooklatch", HOOKLATCH, 1)])
            .current_dir(rig.folder.path());
        let (succeeded, text) = run(send).await;
        assert!(succeeded && !text.contains("quarantined"), "{provider}: {text}");
        sent += 1;
        testkit::eventually(sent, async || rig.mailpit.messages().await.unwrap().len()).await;
    }
}

#[tokio::test]
async fn verify_explains_itself_with_only_the_sources() {
    let folder = tempfile::tempdir().unwrap();
    let vectors: Vec<Value> =
        serde_json::from_str(include_str!("../../../../libs/providers/tests/vectors/hubspot.json")).unwrap();
    let good = &vectors[0];
    let (secret, url, at) =
        (good["secret"].as_str().unwrap(), good["url"].as_str().unwrap(), good["now"].as_i64().unwrap());
    let mut newline = good.clone();
    let body = BASE64_STANDARD.decode(good["body_base64"].as_str().unwrap()).unwrap();
    newline["body_base64"] = BASE64_STANDARD.encode([&body[..], b"\r\n"].concat()).into();

    let verify = async |secret: &str, url: &str, capture: &Value, options: String| {
        fs::write(
            folder.path().join("hooklatch.toml"),
            format!("[sources.s]\nprovider = 'hubspot'\nsecrets = ['{secret}']\npublic_url = '{url}'"),
        )
        .unwrap();
        fs::write(folder.path().join("request.json"), capture.to_string()).unwrap();
        let mut command = std::process::Command::new(HOOKLATCH);
        command.args(format!("verify --source s request.json {options}").split(' ')).current_dir(folder.path());
        let (succeeded, text) = run(command).await;
        assert!(!text.contains(secret));
        (succeeded, text)
    };
    let (succeeded, text) = verify(secret, url, good, format!("--at {at} --json")).await;
    assert!(succeeded);
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["events"], good["events"]);

    for (secret, url, capture, at, explanation) in [
        ("hunter2", url, good, at, "the secret is wrong, or the body was altered"),
        (secret, url, &newline, at, "white space was added"),
        (secret, url, good, at + 1000, "s ago"),
        (secret, "http://internal/in", good, at, "URL mismatch"),
    ] {
        let (succeeded, text) = verify(secret, url, capture, format!("--at {at}")).await;
        assert!(!succeeded);
        assert_contains(&text, &[explanation]);
    }
}
