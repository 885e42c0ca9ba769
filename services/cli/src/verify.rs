//! `hooklatch verify`: why a captured request passes or fails. It reads only the sources of the configuration.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use base64::prelude::*;
use config::Document;
use effect::program::printable;
use jiff::Timestamp;
use providers::{Refusal, Request, Sources, Verifier};
use serde_json::json;

#[derive(clap::Args)]
pub struct Arguments {
    /// The source's name
    #[arg(long)]
    source: String,
    /// When the request arrived, in Unix seconds or RFC 3339 [default: now]
    #[arg(long, value_name = "UNIX", value_parser = |text: &str| effect::rules::parse_time(text).ok_or("not a time"))]
    at: Option<Timestamp>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The request as JSON, with `url`, `headers` and `body_base64`
    file: PathBuf,
}

#[derive(serde::Deserialize)]
struct Capture {
    url: String,
    headers: BTreeMap<String, String>,
    body_base64: String,
}

impl Arguments {
    pub fn run(self, path: &Path) -> anyhow::Result<bool> {
        let (url, request) =
            read_capture(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?;
        let (verifier, now) = (self.verifier(path, &url, false)?, self.at.unwrap_or_else(Timestamp::now));

        let (mut events, mut quarantine) = (Vec::new(), Vec::new());
        let (reason, explanation) = match verifier.verify(&request, now) {
            Ok(verified) => {
                let explanation = format!("signed with secrets[{}]", verified.secret_index);
                for event in verified.open().envelopes {
                    events.extend(
                        (!event.event_id.is_empty()).then(|| (event.event_id.clone(), event.event_type.clone())),
                    );
                    quarantine.extend(event.key().is_none().then_some(event.quarantine_reason));
                }
                (None, explanation)
            }
            Err(refusal) => {
                let as_captured = self.verifier(path, &url, true)?;
                (
                    Some(refusal.code()),
                    format!("{refusal}. {}", advice(&refusal, &verifier, &as_captured, &request, now)),
                )
            }
        };

        if self.json {
            let events = Vec::from_iter(events.iter().map(|(id, kind)| json!({ "id": id, "type": kind })));
            let verdict = json!({ "valid": reason.is_none(), "reason": reason, "explanation": explanation, "events": events, "quarantine": quarantine });
            println!("{verdict:#}");
        } else {
            println!(
                "{}: {}",
                reason.map_or_else(|| "valid".to_owned(), |code| format!("refused, {code}")),
                printable(&explanation)
            );
            events.iter().for_each(|(id, kind)| println!("  event {} {}", printable(id), printable(kind)));
            quarantine.iter().for_each(|reason| println!("  quarantined: {}", printable(reason)));
        }
        Ok(reason.is_none())
    }

    /// The captured URL stands in for a `public_url` that is missing, or for any if it is to `prevail`.
    fn verifier(&self, path: &Path, captured_url: &str, prevail: bool) -> anyhow::Result<Verifier> {
        let mut document = Document::load(path)?;
        if document.get(&["environment"]).is_none() {
            document.set(&["environment"], "offline");
        }
        let key = ["sources", &self.source, "public_url"];
        if document.get(&key[..2]).is_some()
            && (prevail || document.get(&key).is_none())
            && captured_url.starts_with("http")
        {
            document.set(&key, captured_url.split('?').next().unwrap_or_default());
        }
        let root = document.root();
        root.skip();
        let sources = document.finish(Some(Sources::read(&root)))?;
        Ok(Verifier::new(sources.require(&self.source).map_err(|error| anyhow!(error))?.clone())?)
    }
}

fn read_capture(path: &Path) -> anyhow::Result<(String, Request)> {
    let text = std::fs::read_to_string(path)?;
    let capture: Capture = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let header = |(name, value): (&String, &String)| {
        anyhow::Ok((name.parse::<http::HeaderName>()?, http::HeaderValue::from_bytes(value.as_bytes())?))
    };
    // `base64` wraps its output in lines.
    let body = BASE64_STANDARD
        .decode(String::from_iter(capture.body_base64.split_whitespace()))
        .context("`body_base64` is not base64")?;
    let url = capture.url.split('#').next().unwrap_or_default();
    let request = Request {
        headers: capture.headers.iter().map(header).collect::<Result<_, _>>()?,
        query: url.split_once('?').map(|(_, query)| query.to_owned()),
        body: body.into(),
    };
    Ok((url.to_owned(), request))
}

/// A wrong secret and an altered body look the same, so for a mismatch the usual accidents are tried in turn.
fn advice(refusal: &Refusal, verifier: &Verifier, as_captured: &Verifier, request: &Request, now: Timestamp) -> String {
    let matches = |verifier: &Verifier, request: &Request| {
        matches!(verifier.verify(request, now), Ok(_) | Err(Refusal::Stale(_)))
    };
    let urls = verifier.source.signed_url().zip(as_captured.source.signed_url());
    let text = String::from_utf8_lossy(&request.body);
    let accidents = [
        (text.trim_end().to_owned(), "white space was added at its end"),
        (format!("{text}\n"), "its last newline was dropped"),
        (text.replace("\r\n", "\n"), "its line endings were changed to CRLF"),
        (text.trim_start_matches('\u{feff}').to_owned(), "a byte order mark was added"),
    ];
    let accident = || {
        accidents
            .into_iter()
            .find(|(body, _)| matches(verifier, &Request { body: body.clone().into(), ..request.clone() }))
    };

    match (refusal, urls) {
        (Refusal::Stale(_), _) => {
            "Give the time of arrival with --at. If that was it, a clock is wrong or the request was replayed.".into()
        }
        (Refusal::Missing(_), _) => "Check the source's `provider`, and that no proxy drops the header.".into(),
        (Refusal::Malformed(_), _) => "Check the source's `provider`.".into(),
        (Refusal::Mismatch, Some((configured, captured))) if matches(as_captured, request) => {
            format!("This is a URL mismatch: it was signed for {captured}, but `public_url` is {configured}.")
        }
        (_, urls) => match (accident(), urls) {
            (Some((_, accident)), _) => format!("The secret is right and the body was altered: {accident}."),
            (None, Some((configured, _))) => {
                format!("Check the secret, and that the provider's URL is exactly {configured}.")
            }
            (None, None) => {
                "Check that the secret is this endpoint's, and that nothing parses and rewrites the body.".into()
            }
        },
    }
}
