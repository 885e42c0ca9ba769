use std::borrow::Cow;

use jiff::Timestamp;
use ring::{
    hmac,
    signature::{ED25519, UnparsedPublicKey},
};
use subtle::ConstantTimeEq;

/// A configured secret, in the form that its scheme uses.
#[derive(Clone)]
pub(crate) enum Credential {
    Shared(Vec<u8>),
    /// A public key.
    Ed25519(Vec<u8>),
}

/// The signed bytes, in parts so that the body is never copied.
pub(crate) type Message<'a> = Vec<Cow<'a, [u8]>>;

pub(crate) struct Signature<'a> {
    pub algorithm: hmac::Algorithm,
    /// The decoded HMACs that the request offers. While a secret is rotated there are several.
    pub offered: Vec<Vec<u8>>,
    pub ed25519: Vec<Vec<u8>>,
    /// Any one of these may be what was signed.
    pub messages: Vec<Message<'a>>,
    pub signed_at: Option<Timestamp>,
}

impl<'a> Signature<'a> {
    pub fn sha256(offered: impl IntoIterator<Item = Vec<u8>>, message: Message<'a>) -> Self {
        let offered = offered.into_iter().collect();
        Self { algorithm: hmac::HMAC_SHA256, offered, ed25519: Vec::new(), messages: vec![message], signed_at: None }
    }

    pub fn at(self, signed_at: Timestamp) -> Self {
        Self { signed_at: Some(signed_at), ..self }
    }

    pub fn is_from(&self, credential: &Credential) -> bool {
        self.messages.iter().any(|message| match credential {
            Credential::Shared(secret) => {
                let expected = mac(self.algorithm, secret, message);
                self.offered.iter().any(|offered| offered.ct_eq(expected.as_ref()).into())
            }
            Credential::Ed25519(key) => {
                let (key, message) = (UnparsedPublicKey::new(&ED25519, key), message.concat());
                self.ed25519.iter().any(|offered| key.verify(&message, offered).is_ok())
            }
        })
    }
}

pub(crate) fn mac(algorithm: hmac::Algorithm, secret: &[u8], message: &[Cow<[u8]>]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(&hmac::Key::new(algorithm, secret));
    message.iter().for_each(|part| context.update(part));
    context.sign()
}

pub(crate) fn sha256(secret: &[u8], message: &[Cow<[u8]>]) -> hmac::Tag {
    mac(hmac::HMAC_SHA256, secret, message)
}

/// The common layout: some text, then the body.
pub(crate) fn prefixed(prefix: String, body: &[u8]) -> Message<'_> {
    vec![prefix.into_bytes().into(), body.into()]
}

/// The values of `name` in a header such as `t=1,v1=a,v1=b`.
pub(crate) fn values<'h>(header: &'h str, separator: char, name: &'h str) -> impl Iterator<Item = &'h str> {
    header.split(separator).filter_map(move |entry| entry.trim().strip_prefix(name)?.strip_prefix('='))
}
