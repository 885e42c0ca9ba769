use std::sync::LazyLock;

use hooklatch_providers::{Request, Verifier};
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::{NOW, draft, receive, source, vectors};

/// The vectors that verify, each with its source.
static VALID: LazyLock<Vec<(vectors::Vector, Verifier)>> = LazyLock::new(|| {
    let valid = |provider| {
        vectors::of(provider).into_iter().filter(|vector| vector.valid).map(move |vector| (provider, vector))
    };
    let with_source = |(provider, vector): (&str, vectors::Vector)| {
        let source = vector.source(provider, "");
        (vector, source)
    };
    vectors::presets().flat_map(valid).map(with_source).collect()
});

static STRIPE: LazyLock<Verifier> = LazyLock::new(|| source("provider = 'stripe'\nsecrets = ['s']"));

static HMAC: LazyLock<Verifier> = LazyLock::new(|| {
    source(
        "provider = 'hmac'\nsecrets = ['s']\nsignature = { header = 'x', timestamp_prefix = 't=', signed = '{timestamp}{body}' }\n\
         identity = { batch = 'body', event_id = '[body.id, body.type]', occurred_at = 'body.time', version = 'body.eventId' }",
    )
});

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "[ab\"é ,:]{0,3}".prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec(("a|b|ab|é|pending_webhooks", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// The same value with other white space, every character escaped, and keys in reverse.
fn reformat(value: &Value) -> String {
    let escape =
        |text: &str| format!("\"{}\"", String::from_iter(text.encode_utf16().map(|unit| format!("\\u{unit:04X}"))));
    match value {
        Value::String(text) => escape(text),
        Value::Array(list) => format!("[\n{} ]", Vec::from_iter(list.iter().map(reformat)).join(" ,\t")),
        Value::Object(members) => {
            let members = members.iter().rev().map(|(name, value)| format!("{} : {}", escape(name), reformat(value)));
            format!("{{ {}\r\n}}", Vec::from_iter(members).join(", "))
        }
        other => other.to_string(),
    }
}

fn fingerprint(body: impl ToString) -> envelope::Key {
    receive(&STRIPE, body.to_string()).fingerprint()
}

/// Splices awkward bytes into a real payload, which reaches further into a parser than noise does.
fn damage(bytes: &[u8], edits: &[(Index, usize, Vec<u8>)]) -> Vec<u8> {
    edits.iter().fold(bytes.to_vec(), |mut bytes, (place, length, insert)| {
        let start = place.index(bytes.len() + 1);
        bytes.splice(start..bytes.len().min(start + length), insert.iter().copied());
        bytes
    })
}

fn edits() -> impl Strategy<Value = Vec<(Index, usize, Vec<u8>)>> {
    let awkward =
        ["\\ud800", "\\u0000", "99999999999999999999", "-", "1e999", "\"", "[", "é", "%", "=", ",", ".", "null"];
    let insert = prop_oneof![
        prop::sample::select(awkward.to_vec()).prop_map(Vec::from),
        prop::collection::vec(any::<u8>(), 0..40)
    ];
    prop::collection::vec((any::<Index>(), 0..4usize, insert), 1..4)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::with_cases(3000) })]

    #[test]
    fn no_signed_bytes_panic_a_parser_or_get_lost(which: Index, edits in edits()) {
        let (vector, source) = which.get(&VALID);
        let body = damage(&vector.request().body, &edits);
        for source in [source, &HMAC] {
            let request = source.sign(draft(&body, &[])).unwrap_or_else(|| STRIPE.sign(draft(&body, &[])).unwrap());
            let source = if source.verify(&request, NOW).is_ok() { source } else { &STRIPE };
            let opened = source.verify(&request, NOW).unwrap().open();
            prop_assert!(!opened.envelopes.is_empty() || opened.reply.is_some());
            prop_assert!(opened.envelopes.iter().all(|event| event.key().is_some() == event.quarantine_reason.is_empty()));
        }
    }

    #[test]
    fn no_header_or_query_panics_a_parser(which: Index, header: Index, edits in edits(), gzip: bool) {
        let (vector, source) = which.get(&VALID);
        let mut request = vector.request();
        let name = header.get(&Vec::from_iter(request.headers.keys().cloned())).clone();
        if let Ok(value) = http::HeaderValue::from_bytes(&damage(request.headers[&name].as_bytes(), &edits)) {
            request.headers.insert(name, value);
        }
        request.query = request.query.map(|query| String::from_utf8_lossy(&damage(query.as_bytes(), &edits)).into_owned());
        request.headers.extend(gzip.then(|| (http::header::CONTENT_ENCODING, "gzip".parse().unwrap())));
        // Whatever passes is still the provider's own body.
        if let Ok(verified) = source.verify(&request, vector.now()) {
            let original = source.verify(&vector.request(), vector.now()).unwrap().open().envelopes;
            prop_assert!(verified.open().envelopes.iter().map(|event| &event.body).eq(original.iter().map(|event| &event.body)));
        }
    }

    #[test]
    fn a_change_to_any_signed_byte_is_refused(which: Index, place: Index, flip in 1..=255u8) {
        let (vector, source) = which.get(&VALID);
        let original = vector.request();
        let mut body = original.body.to_vec();
        *place.get_mut(&mut body) ^= flip;
        // A Twilio callback's signature covers its decoded pairs, so `%2b` for `%2B` changes nothing that is signed.
        let pairs = |form| String::from_iter(form_urlencoded::parse(form).flat_map(|(name, value)| [name, value]));
        prop_assume!(source.source.scope.provider != "twilio-callbacks" || pairs(&body) != pairs(&original.body));
        let altered = Request { body: body.clone().into(), ..original.clone() };
        prop_assert!(source.verify(&altered, vector.now()).is_err(), "{}", vector.name);
    }

    #[test]
    fn a_change_to_a_signed_time_or_url_is_refused(which: Index, seconds in 1..200i64) {
        let (vector, source) = which.get(&VALID);
        let mut request = vector.request();
        let (now, other) = (vector.now().as_second().to_string(), (vector.now().as_second() - seconds).to_string());
        if source.source.signed_url().is_some() && seconds % 2 == 0 {
            request.query = Some(format!("{}&x={seconds}", request.query.unwrap_or_default()));
        } else {
            request.headers.values_mut().for_each(|value| *value = value.to_str().unwrap().replace(&now, &other).parse().unwrap());
        }
        let is_same = (&request.headers, &request.query) == (&vector.request().headers, &vector.request().query);
        prop_assert_eq!(source.verify(&request, vector.now()).is_ok(), is_same, "{}", vector.name);
    }

    #[test]
    fn the_fingerprint_ignores_formatting_and_the_changing_fields(data in any_json(), pending: u8) {
        let event = |pending| json!({ "id": "evt_1", "pending_webhooks": pending, "data": data });
        prop_assert_eq!(fingerprint(event(0)), fingerprint(reformat(&event(pending))));
    }

    #[test]
    fn the_fingerprint_ignores_nothing_else(one in any_json(), other in any_json()) {
        let event = |data| json!({ "id": "evt_1", "data": data });
        prop_assert_eq!(fingerprint(event(&one)) == fingerprint(event(&other)), one == other);
    }
}

#[test]
fn the_fingerprint_tells_near_twins_apart() {
    let twins = [
        ("9007199254740993", "9007199254740992"),
        ("1", "\"1\""),
        ("\"\\ud800\"", "\"\\ud801\""),
        ("[1,2]", "[2,1]"),
        ("[[1],2]", "[[1,2]]"),
        ("{\"a\":null}", "{}"),
        ("{\"a\":1,\"a\":2}", "{\"a\":2,\"a\":1}"),
        ("{\"pending_webhooks\":1}", "{\"pending_webhooks\":2}"),
    ];
    for (one, other) in twins {
        assert_ne!(fingerprint(format!("{{\"data\":{one}}}")), fingerprint(format!("{{\"data\":{other}}}")), "{one}");
    }
}
