//! Whoever has seen well-signed requests, but not the secret, cannot make another that verifies.
//!
//! An input is a byte that picks the sender, a line with the query, a line for each header, an empty line and the body.

use std::io::Read;

use http::{HeaderName, HeaderValue};
use jiff::SignedDuration;
use providers::Request;

use crate::{
    senders::{MAX_BODY, SENDERS, Sender, gzipped},
    within,
};

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (index, Sender { verifier, request, now }) in SENDERS.iter().enumerate() {
        let too_large = Request { body: vec![b'a'; 64 * MAX_BODY].into(), ..request.clone() };
        let mut requests = vec![request.clone(), gzipped(request)];
        requests.extend((index == 0).then(|| gzipped(&too_large)));
        // Unless the seeds verify, nothing near them does, and the check proves nothing.
        assert!(verifier.verify(&read(&write(request)), *now).is_ok());
        seeds.extend(requests.iter().map(|request| [vec![index as u8], write(request)].concat()));
    }
    seeds
}

pub fn check(input: &[u8]) {
    let Some((sender, input)) = Sender::pick(input) else { return };
    let (request, verifier) = (read(input), &sender.verifier);
    let inflating = if request.is_gzipped() { (512 << 10) + 64 * MAX_BODY } else { 0 };
    if within((16 << 10) + 64 * input.len() + inflating, || verifier.verify(&request, sender.now)).is_ok() {
        // The vectors of one provider share secrets, and an input can take over a whole request from another seed.
        let is_genuine = |request: &Request| {
            let mut genuine = SENDERS.iter().filter(|other| other.provider() == sender.provider());
            genuine.any(|other| other.protected(&other.request) == sender.protected(request))
        };
        assert!(is_genuine(&request) || is_genuine(&inflated(&request)), "a forged request verifies");
        verifier.verify(&request, sender.now).unwrap().open();
    }

    let later = sender.now + SignedDuration::from_hours(24);
    if verifier.verify(&request, later).is_ok() {
        assert!(verifier.verify(&sender.request, later).is_ok(), "an old request was made to look new");
    }
}

fn inflated(request: &Request) -> Request {
    let mut body = Vec::new();
    let _ = flate2::read::MultiGzDecoder::new(&request.body[..]).read_to_end(&mut body);
    Request { body: body.into(), ..request.clone() }
}

fn write(request: &Request) -> Vec<u8> {
    let mut text = format!("{}\n", request.query.as_deref().unwrap_or_default()).into_bytes();
    for (name, value) in &request.headers {
        text.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"].concat());
    }
    [&text[..], b"\n", &request.body].concat()
}

/// Passes over the headers that the HTTP server would not let through.
fn read(input: &[u8]) -> Request {
    let end = input.windows(2).position(|pair| pair == b"\n\n").unwrap_or(input.len());
    let mut lines = input[..end].split(|byte| *byte == b'\n');
    let query = lines.next().filter(|query| !query.is_empty()).map(|query| String::from_utf8_lossy(query).into_owned());
    let header = |line: &[u8]| {
        let mut halves = line.splitn(2, |byte| *byte == b':');
        HeaderName::from_bytes(halves.next()?).ok().zip(HeaderValue::from_bytes(halves.next()?).ok())
    };
    let body = input.get(end + 2..).unwrap_or_default().to_vec().into();
    Request { headers: lines.filter_map(header).collect(), query, body }
}
