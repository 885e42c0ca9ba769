//! Any other sender that signs with an HMAC, described by the source's `signature.*` keys.

use std::sync::Arc;

use base64::{
    engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_NO_PAD_INDIFFERENT},
    prelude::*,
};
use bytes::Bytes;
use config::Section;
use jiff::Timestamp;
use json::Json;
use ring::hmac::{self, Algorithm};

use crate::{
    Draft, Refusal, Request, form,
    provider::{Identity, Provider},
    signature::{Credential, Message, Signature, mac},
    time::{signed_milliseconds, signed_seconds},
};

struct Hmac {
    header: String,
    algorithm: Algorithm,
    encoding: Encoding,
    secret_encoding: Option<Encoding>,
    /// Between the entries of a header that has several.
    separator: Option<String>,
    /// Before each signature, such as `sha256=`.
    prefix: String,
    layout: Vec<Piece>,
    time: Option<(TimePlace, TimeFormat)>,
}

#[derive(Clone, Copy)]
enum Encoding {
    Hex,
    Base64,
    Base64Url,
}

#[derive(PartialEq)]
enum Piece {
    Text(String),
    Header(String),
    Body,
    Timestamp,
    Url,
}

enum TimePlace {
    Header(String),
    /// An entry of the signature's header with this prefix, such as `t=`.
    Entry(String),
}

#[derive(Clone, Copy)]
enum TimeFormat {
    Seconds,
    Milliseconds,
    Rfc3339,
}

pub(super) fn read(source: &Section) -> Option<Arc<dyn Provider>> {
    use {Encoding::*, TimeFormat::*};
    let section = source.section("signature");
    let algorithms = [
        ("sha256", hmac::HMAC_SHA256),
        ("sha1", hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY),
        ("sha384", hmac::HMAC_SHA384),
        ("sha512", hmac::HMAC_SHA512),
    ];
    let secret_encodings = [("text", None), ("hex", Some(Hex)), ("base64", Some(Base64))];

    let entry = section.optional("timestamp_prefix").map(TimePlace::Entry);
    let separator = section.optional("separator").or_else(|| entry.as_ref().map(|_| ",".to_owned()));
    let place = section.optional("timestamp_header").map(TimePlace::Header).or(entry);
    let format = section
        .choice("timestamp_format", &[("seconds", Seconds), ("milliseconds", Milliseconds), ("rfc3339", Rfc3339)]);

    let layout = layout(&section.optional("signed").unwrap_or_else(|| "{body}".to_owned())).and_then(|layout| {
        match (layout.contains(&Piece::Body), layout.contains(&Piece::Timestamp), place.is_some()) {
            (false, ..) => Err("put {body} in it, or the body could be anything"),
            (_, false, true) => Err("put {timestamp} in it: a time that is not signed proves nothing"),
            (_, true, false) => Err("say where the time is, with `timestamp_header` or `timestamp_prefix`"),
            _ => Ok(layout),
        }
    });
    let layout = layout.map_err(|fix| section.fault("signed", "this layout cannot be used", fix));
    Some(Arc::new(Hmac {
        algorithm: section.choice("algorithm", &algorithms).unwrap_or(hmac::HMAC_SHA256),
        encoding: section
            .choice("encoding", &[("hex", Hex), ("base64", Base64), ("base64url", Base64Url)])
            .unwrap_or(Hex),
        secret_encoding: section.choice("secret_encoding", &secret_encodings).flatten(),
        prefix: section.optional("prefix").unwrap_or_default(),
        separator,
        time: place.map(|place| (place, format.unwrap_or(Seconds))),
        header: section.required("header", "\"X-Signature\"")?,
        layout: layout.ok()?,
    }))
}

fn layout(text: &str) -> Result<Vec<Piece>, &'static str> {
    const FIX: &str = "use text and the placeholders {body}, {timestamp}, {url} and {header:Name}";
    let mut parts = text.split('{');
    let mut pieces = vec![Piece::Text(parts.next().unwrap_or_default().to_owned())];
    for part in parts {
        let (name, text) = part.split_once('}').ok_or(FIX)?;
        let placeholder = match name {
            "body" => Piece::Body,
            "timestamp" => Piece::Timestamp,
            "url" => Piece::Url,
            _ => Piece::Header(name.strip_prefix("header:").ok_or(FIX)?.to_owned()),
        };
        pieces.extend([placeholder, Piece::Text(text.to_owned())]);
    }
    Ok(pieces)
}

impl Encoding {
    fn decode(self, text: &str) -> Option<Vec<u8>> {
        match self {
            Self::Hex => hex::decode(text).ok(),
            Self::Base64 => STANDARD_PAD_INDIFFERENT.decode(text).ok(),
            Self::Base64Url => URL_SAFE_NO_PAD_INDIFFERENT.decode(text).ok(),
        }
    }

    fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Hex => hex::encode(bytes),
            Self::Base64 => STANDARD_PAD_INDIFFERENT.encode(bytes),
            Self::Base64Url => URL_SAFE_NO_PAD_INDIFFERENT.encode(bytes),
        }
    }
}

impl TimeFormat {
    fn parse(self, text: &str) -> Result<Timestamp, Refusal> {
        match self {
            Self::Seconds => signed_seconds(text),
            Self::Milliseconds => signed_milliseconds(text),
            Self::Rfc3339 => text.parse().map_err(|_| Refusal::Malformed("its timestamp is not in RFC 3339")),
        }
    }

    fn print(self, time: Timestamp) -> String {
        match self {
            Self::Seconds => time.as_second().to_string(),
            Self::Milliseconds => time.as_millisecond().to_string(),
            Self::Rfc3339 => format!("{time:.0}"),
        }
    }
}

impl Hmac {
    fn message<'a>(&self, request: &'a Request, url: &str, time: &str) -> Result<Message<'a>, Refusal> {
        let bytes = |piece: &Piece| match piece {
            Piece::Body => Ok(request.body[..].into()),
            Piece::Header(name) => Ok(request.signed_header(name)?.as_bytes().into()),
            Piece::Text(text) => Ok(text.as_bytes().to_vec().into()),
            Piece::Timestamp => Ok(time.as_bytes().to_vec().into()),
            Piece::Url => Ok(url.as_bytes().to_vec().into()),
        };
        self.layout.iter().map(bytes).collect()
    }
}

impl Provider for Hmac {
    fn credential(&self, secret: &str) -> Result<Credential, String> {
        let key =
            self.secret_encoding.map_or_else(|| Some(secret.as_bytes().to_vec()), |encoding| encoding.decode(secret));
        key.map(Credential::Shared)
            .ok_or_else(|| "write it in the encoding that `signature.secret_encoding` names".into())
    }

    fn signs_url(&self) -> bool {
        self.layout.contains(&Piece::Url)
    }

    fn knows_identity(&self) -> bool {
        false
    }

    fn signature<'a>(&self, request: &'a Request, url: &str) -> Result<Signature<'a>, Refusal> {
        let header = request.signed_header(&self.header)?;
        let entries =
            self.separator.as_ref().map_or_else(|| vec![header], |separator| header.split(separator).collect());
        let after = |prefix: &str| Vec::from_iter(entries.iter().filter_map(|entry| entry.trim().strip_prefix(prefix)));
        let time = match &self.time {
            Some((TimePlace::Header(name), _)) => request.signed_header(name)?,
            Some((TimePlace::Entry(prefix), _)) => after(prefix).first().copied().unwrap_or_default(),
            None => "",
        };
        let offered = after(&self.prefix).into_iter().filter_map(|digest| self.encoding.decode(digest));
        let signed_at = self.time.as_ref().map(|(_, format)| format.parse(time)).transpose()?;
        Ok(Signature {
            algorithm: self.algorithm,
            signed_at,
            ..Signature::sha256(offered, self.message(request, url, time)?)
        })
    }

    fn document(&self, request: &Request) -> Bytes {
        let is_form =
            request.header("content-type").is_some_and(|kind| kind.to_lowercase().starts_with(form::CONTENT_TYPE));
        // Some clients label JSON as a form unless they are told otherwise.
        if is_form && Json::parse(&request.body).is_err() { form::to_json(&request.body) } else { request.body.clone() }
    }

    fn identify(&self, event: Json, _: &Request) -> Identity {
        Identity { event_type: event.get("type").as_id(), ..Identity::default() }
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let time = self.time.as_ref().map(|(_, format)| format.print(draft.now)).unwrap_or_default();
        let mut header = String::new();
        match &self.time {
            Some((TimePlace::Header(name), _)) => draft.set_header(name, &time),
            Some((TimePlace::Entry(prefix), _)) => {
                header = format!("{prefix}{time}{}", self.separator.as_deref().unwrap_or(","))
            }
            None => {}
        }
        for piece in &self.layout {
            if let Piece::Header(name) = piece {
                draft.default_header(name, &draft.body_id());
            }
        }
        let digest =
            mac(self.algorithm, secret, &self.message(&draft.request, &draft.url(), &time).unwrap_or_default());
        draft.set_header(&self.header, &format!("{header}{}{}", self.prefix, self.encoding.encode(digest.as_ref())));
    }

    fn refresh(&self, _: &mut Draft) {}
}
