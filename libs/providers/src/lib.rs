//! What hooklatch knows about senders: how each signs a request, and what identifies its events. Nothing here does I/O.
//!
//! A [`Source`] is one configured endpoint. Its [`Verifier`] checks a request, and only a [`Verified`] request can be
//! opened into envelopes. What differs between senders is behind the `Provider` trait, one module each in `presets`.

mod api;
mod draft;
mod fingerprint;
mod form;
mod headers;
mod open;
mod overrides;
mod presets;
mod provider;
mod signature;
mod source;
mod time;
mod verify;

pub use api::{Api, Feed};
pub use draft::Draft;
pub use headers::Headers;
pub use open::Opened;
pub use presets::{SigningKey, names};
pub use provider::{Reply, Request};
pub use source::{Source, Sources, parse_url};
pub use verify::{Refusal, Verified, Verifier};
