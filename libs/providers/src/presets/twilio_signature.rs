//! What Twilio's two kinds of webhook share.

use base64::prelude::*;
use ring::hmac::{HMAC_SHA1_FOR_LEGACY_USE_ONLY as HMAC_SHA1, HMAC_SHA256};

use crate::{
    Draft, Refusal, Request,
    signature::{Signature, mac, values},
};

const HEADER: &str = "x-twilio-signature";

/// The signature covers the URL and then `rest`.
pub(super) fn read(request: &Request, url: &str, rest: &str) -> Result<Signature<'static>, Refusal> {
    let settings = request.header("x-twilio-webhooks-signature-settings").unwrap_or_default();
    let algorithm = match values(settings, ',', "algorithm").next() {
        None | Some("HMAC_SHA1") => HMAC_SHA1,
        Some("HMAC_SHA256") => HMAC_SHA256,
        Some(_) => return Err(Refusal::Malformed("it names an unknown algorithm")),
    };
    let offered = BASE64_STANDARD.decode(request.signed_header(HEADER)?).ok();
    let messages = url_forms(url).map(|url| vec![format!("{url}{rest}").into_bytes().into()]).into();
    Ok(Signature { algorithm, messages, ..Signature::sha256(offered, Vec::new()) })
}

pub(super) fn write(draft: &mut Draft, secret: &[u8], rest: &str) {
    let digest = mac(HMAC_SHA1, secret, &[draft.url().as_bytes().into(), rest.as_bytes().into()]);
    draft.set_header(HEADER, &BASE64_STANDARD.encode(digest));
}

/// Twilio signs the URL with its port or without, and does not say which. Nothing else in it may be touched.
fn url_forms(url: &str) -> [String; 2] {
    let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
    let (authority, tail) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let given = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let (host, port) = given.unwrap_or((authority, if scheme == "https" { "443" } else { "80" }));
    [format!("{scheme}://{host}{tail}"), format!("{scheme}://{host}:{port}{tail}")]
}
