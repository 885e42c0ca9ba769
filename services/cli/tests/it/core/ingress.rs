use testkit::local::http_client;

use crate::rig::{stripe::*, *};

#[tokio::test]
async fn case_03_a_bad_signature_gets_a_bare_401_and_leaves_nothing() {
    let rig = Rig::new(&[BILLING]).await;
    let mut command = rig.command("serve ingress");
    // Ingress needs no database.
    command.env_remove("DATABASE_URL").env("RUST_LOG", "trace");
    let (ingress, body) = (rig.start(command).await, invoice_paid("evt_1", "in_1").to_string());

    let sign = |secret, time| signature(secret, time, body.as_bytes());
    for request in [
        ingress.request("billing").header("stripe-signature", sign(SECRET, now())).body(body.replace("1500", "1")),
        ingress.request("billing").header("stripe-signature", sign("whsec_other", now())).body(body.clone()),
        ingress.request("billing").header("stripe-signature", sign(SECRET, now() - 400)).body(body.clone()),
        ingress.request("billing").body(body.clone()),
    ] {
        assert_eq!(answer(request).await, (401, String::new()));
    }
    assert!(!rig.stream().inspect().await.unwrap().has_history);
    ingress.deliver(&body).await;

    let (log, (_, metrics)) = (ingress.daemon.log(), ingress.monitor("metrics").await);
    assert_contains(&log, &["signature_mismatch", "signature_stale", "signature_missing"]);
    assert_contains(&metrics, &[r#"hooklatch_requests_refused_total{source="billing",reason="signature_mismatch"} 2"#]);
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()), "logs are JSON");
    assert!(![SECRET, "buyer@example.com"].iter().any(|private| log.contains(private) || metrics.contains(private)));
}

#[tokio::test]
async fn unknown_source_wrong_method_and_size_have_their_own_answers() {
    let rig = Rig::new(&[BILLING, "max_body = '1 KiB'"]).await;
    let ingress = rig.serve("ingress").await;
    assert_eq!(answer(ingress.signed("nobody", "{}")).await.0, 404);
    assert_eq!(answer(http_client().get(format!("http://{}/hooks/billing", ingress.address("ingress")))).await.0, 405);
    assert_eq!(answer(ingress.signed("billing", " ".repeat(1025))).await.0, 413);
    assert_eq!(answer(ingress.signed("billing", " ".repeat(8 << 20))).await.0, 413);
    assert_eq!(answer(ingress.signed("billing", "{}").header("x-padding", "x".repeat(40 << 10))).await.0, 431);
    assert!(!rig.stream().inspect().await.unwrap().has_history);
    ingress.deliver(" ".repeat(1024)).await;
}

#[tokio::test]
async fn what_is_signed_but_unusable_is_kept_and_claims_no_key() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let (all, event) = (rig.serve("all").await, invoice_paid("evt_1", "in_1").to_string());
    for body in ["{oops", "{}", &"[".repeat(100), &event.replace("\"livemode\":true", "\"livemode\":false")] {
        all.deliver(body).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    let reasons =
        rig.sql("select reason from @inbox.quarantine join @inbox.payloads on delivery_id = any (deliveries)").await;
    assert_eq!(reasons.len(), 4);
    assert_contains(&reasons.join("\n"), &["not JSON", "no ID", "test-mode"]);
    assert!(rig.subjects().await.is_empty());

    all.deliver(event).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}
