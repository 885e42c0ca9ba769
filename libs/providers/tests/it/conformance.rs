//! What every preset must get right, each on its own provider's payloads.

use std::time::Duration;

use envelope::{Envelope, Key};
use hooklatch_providers::{Draft, Request, Verifier};

use crate::{NOW, draft, open, source, vectors};

/// A change to a delivery: text in its body or in a header's value, and what replaces it.
type Edit = (&'static str, &'static str);

struct Contract {
    provider: &'static str,
    headers: &'static [(&'static str, &'static str)],
    body: &'static str,
    /// What the provider changes when it delivers the event again.
    retry: &'static [Edit],
    /// Each of these makes it another event.
    others: &'static [Edit],
    /// ID, type, account and object.
    identity: [&'static str; 4],
    occurred_at: Option<&'static str>,
}

const CONTRACTS: [Contract; 10] = [
    Contract {
        provider: "stripe",
        headers: &[],
        body: r#"{"id":"evt_1","type":"invoice.paid","created":1790000000,"account":"acct_1","pending_webhooks":2,"data":{"object":{"id":"in_1"}}}"#,
        retry: &[("s\":2", "s\":1")],
        others: &[("evt_1", "evt_2"), ("acct_1", "acct_2")],
        identity: ["evt_1", "invoice.paid", "acct_1", "in_1"],
        occurred_at: Some("2026-09-21T14:13:20Z"),
    },
    Contract {
        provider: "shopify",
        headers: &[
            ("shopify-webhook-id", "hook-1"),
            ("shopify-event-id", "action-1"),
            ("shopify-topic", "orders/paid"),
            ("shopify-shop-domain", "one.myshopify.com"),
            ("shopify-triggered-at", "2026-09-21T14:13:20.123456789Z"),
        ],
        body: r#"{"id":9007199254740993}"#,
        retry: &[],
        others: &[("hook-1", "hook-2"), ("one.", "two.")],
        identity: ["hook-1", "orders/paid", "one.myshopify.com", "9007199254740993"],
        occurred_at: Some("2026-09-21T14:13:20.123456789Z"),
    },
    Contract {
        provider: "paddle",
        headers: &[],
        body: r#"{"event_id":"evt_1","event_type":"subscription.updated","occurred_at":"2026-09-21T14:13:20.000001Z","notification_id":"ntf_1","data":{"id":"sub_1"}}"#,
        retry: &[("ntf_1", "ntf_2")],
        others: &[("evt_1", "evt_2")],
        identity: ["evt_1", "subscription.updated", "", "sub_1"],
        occurred_at: Some("2026-09-21T14:13:20.000001Z"),
    },
    Contract {
        provider: "github",
        headers: &[("x-github-delivery", "guid-1"), ("x-github-event", "issues"), ("x-github-hook-id", "first")],
        body: r#"{"action":"opened","issue":{"id":7},"repository":{"id":8},"installation":{"id":9}}"#,
        retry: &[("first", "second")],
        others: &[("guid-1", "guid-2")],
        identity: ["guid-1", "issues.opened", "9", "7"],
        occurred_at: None,
    },
    Contract {
        provider: "hubspot",
        headers: &[],
        body: r#"[{"eventId":1,"portalId":22,"occurredAt":1790000000001,"subscriptionType":"contact.propertyChange","attemptNumber":0,"objectId":33,"propertyName":"email"}]"#,
        retry: &[("r\":0", "r\":1")],
        others: &[("email", "phone"), (":22", ":23"), (":33", ":34")],
        identity: ["1", "contact.propertyChange", "22", "33"],
        occurred_at: Some("2026-09-21T14:13:20.001Z"),
    },
    Contract {
        provider: "twilio",
        headers: &[],
        body: r#"[{"id":"AC1","type":"com.twilio.eventstreams.test-event","source":"/2010-04-01/Accounts/AC1/Sinks/DG1.json","time":"2026-09-21T14:13:20.500Z","data":{"test_id":"one"}}]"#,
        retry: &[],
        others: &[("one", "two"), ("\"AC1", "\"AC2")],
        identity: ["AC1", "com.twilio.eventstreams.test-event", "AC1", "DG1"],
        occurred_at: Some("2026-09-21T14:13:20.5Z"),
    },
    Contract {
        provider: "twilio-callbacks",
        headers: &[("i-twilio-idempotency-token", "first")],
        body: "AccountSid=AC1&MessageSid=SM1&MessageStatus=sent",
        retry: &[("first", "second"), ("AccountSid=AC1&MessageSid=SM1", "MessageSid=SM1&AccountSid=AC1")],
        others: &[("sent", "delivered"), ("SM1", "SM2")],
        identity: ["SM1", "sent", "AC1", "SM1"],
        occurred_at: None,
    },
    Contract {
        provider: "slack",
        headers: &[("x-slack-retry-reason", "none")],
        body: r#"{"type":"event_callback","event_id":"Ev1","team_id":"T1","event_time":1790000000,"event":{"type":"message","event_ts":"1790000000.000200"}}"#,
        retry: &[("none", "http_timeout")],
        others: &[("Ev1", "Ev2")],
        identity: ["Ev1", "message", "T1", ""],
        occurred_at: Some("2026-09-21T14:13:20.0002Z"),
    },
    Contract {
        provider: "standard-webhooks",
        headers: &[("svix-id", "msg_1")],
        body: r#"{"type":"contact.created","timestamp":"2026-09-21T16:13:20+02:00","data":{"id":"c1"}}"#,
        retry: &[],
        others: &[("msg_1", "msg_2")],
        identity: ["msg_1", "contact.created", "", "c1"],
        occurred_at: Some("2026-09-21T14:13:20Z"),
    },
    Contract {
        provider: "semitexa",
        headers: &[("x-webhook-event-id", "one"), ("x-webhook-event-type", "order.paid")],
        body: r#"{"order":1}"#,
        retry: &[],
        others: &[("one", "two")],
        identity: ["one", "order.paid", "", ""],
        occurred_at: None,
    },
];

impl Contract {
    fn source(&self, settings: &str) -> Verifier {
        source(&format!(
            "provider = '{}'\nsecrets = ['c2VjcmV0']\npublic_url = 'https://example.com/in?a=b'\n{settings}",
            self.provider
        ))
    }

    fn draft(&self, edits: &[Edit], age: u64) -> Draft {
        let edit = |text: &str| edits.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new));
        let headers = self.headers.iter().map(|(name, value)| (name.parse().unwrap(), edit(value).parse().unwrap()));
        Draft::new(edit(self.body).into(), headers.collect(), NOW - Duration::from_secs(age), "unique".into())
    }

    fn receive(&self, settings: &str, draft: Draft) -> Envelope {
        let source = self.source(settings);
        open(&source, &source.sign(draft).unwrap()).remove(0)
    }
}

fn claim(envelope: &Envelope) -> (Key, Key, String) {
    (*envelope.key().expect(&envelope.quarantine_reason), envelope.fingerprint(), envelope.schema.clone())
}

#[test]
fn every_preset_has_a_contract_here() {
    assert!(vectors::presets().eq(CONTRACTS.iter().map(|contract| contract.provider)));
}

#[test]
fn an_event_has_its_identity() {
    for contract in CONTRACTS {
        let event = contract.receive("", contract.draft(&[], 0));
        assert_eq!([&event.event_id, &event.event_type, &event.account, &event.object_id], contract.identity);
        assert_eq!(event.occurred().map(|time| time.to_string()).as_deref(), contract.occurred_at);
        assert!(!event.headers.keys().any(|name| name.contains("signature") || name.contains("hmac")));
    }
}

#[test]
fn a_retry_is_a_plain_duplicate() {
    for contract in CONTRACTS {
        let (first, retry) =
            (contract.receive("", contract.draft(&[], 60)), contract.receive("", contract.draft(contract.retry, 0)));
        assert_eq!(claim(&first), claim(&retry), "{}", contract.provider);
    }
}

#[test]
fn distinct_events_stay_distinct() {
    for contract in CONTRACTS {
        let first = contract.receive("", contract.draft(&[], 0));
        let mut fresh = contract.draft(&[], 0);
        assert!(contract.source("").source.refresh(&mut fresh));
        for other in contract.others.iter().map(|edit| contract.draft(&[*edit], 0)).chain([fresh]) {
            let other = contract.receive("", other);
            assert_ne!(claim(&first).0, claim(&other).0, "{}", contract.provider);
            // By default this is also what an action happens once per.
            assert_ne!((&first.account, first.unique_id()), (&other.account, other.unique_id()));
        }
    }
}

#[test]
fn any_identity_can_be_overridden_and_any_account_expected() {
    for contract in CONTRACTS {
        let settings =
            "identity = { event_id = \"['a', headers['Content-Type'] | length > 0 and 1]\", account = \"'b'\" }";
        let event = contract.receive(&format!("accounts = ['b']\n{settings}"), contract.draft(&[], 0));
        assert_eq!((event.unique_id(), event.account.as_str(), event.key().is_some()), ("a:1", "b", true));

        let stranger = contract.receive("accounts = ['b', 5]", contract.draft(&[], 0));
        assert!(stranger.key().is_none() && stranger.quarantine_reason.contains("accounts"), "{}", contract.provider);
    }
}

/// A HubSpot event's key is made with the fingerprint's hash, so a change to that would run past work again.
#[test]
fn an_identity_that_is_a_hash_never_changes() {
    assert_eq!(CONTRACTS[4].receive("", CONTRACTS[4].draft(&[], 0)).unique_id(), "1:cd3612e8b5b0c367a037f8e5796c9d32");
}

#[test]
fn slack_gets_its_challenge_back_and_its_loss_notice_is_kept() {
    let slack = CONTRACTS[7].source("");
    let opened = |body| slack.verify(&slack.sign(draft(body, &[])).unwrap(), NOW).unwrap().open();
    let handshake = opened(r#"{"type":"url_verification","challenge":"a\"b"}"#);
    assert_eq!((handshake.reply.unwrap().body.as_str(), handshake.envelopes.len()), (r#"{"challenge":"a\"b"}"#, 0));
    assert!(opened(r#"{"type":"app_rate_limited"}"#).envelopes[0].quarantine_reason.contains("rate limit"));
}

#[test]
fn a_public_key_is_never_an_hmac_secret() {
    let key = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    let with = |prefix| source(&format!("provider = 'standard-webhooks'\nsecrets = ['{prefix}{key}']"));
    let forged: Request = with("whsec_").sign(draft("{}", &[])).unwrap();
    assert!(with("whpk_").verify(&forged, NOW).is_err());
}

#[test]
fn a_batch_is_bounded() {
    let (hubspot, batch) = (CONTRACTS[4].source(""), |size| format!("[{}]", vec!["{}"; size].join(",")));
    let events = |size| open(&hubspot, &hubspot.sign(draft(batch(size), &[])).unwrap());
    assert_eq!((events(0).len(), events(10_000).len()), (0, 10_000));
    assert_eq!(events(10_001)[0].body, batch(10_001), "kept whole");
}
