//! A hash of what an event says, blind to whitespace, key order and the spelling of escapes.

use json::{Json, Kind};
use ring::digest::{Context, SHA256};

/// Raise this with any change to what is hashed, here or in a preset's changing fields. Fingerprints of different
/// versions are not compared, so an upgrade quarantines nothing.
pub(crate) const VERSION: u32 = 1;

/// The hash as part of an event's identity. That goes into keys, so unlike a fingerprint it can never change: a
/// later version of [`of`] has to leave this function's result as it is.
pub(crate) fn of_identity(event: Json, ignored: &[&str]) -> [u8; 16] {
    of(event, ignored)
}

/// `ignored` holds paths with dots. A path passes through arrays, so `items.seen` is that field of every item.
pub(crate) fn of(event: Json, ignored: &[&str]) -> [u8; 16] {
    let mut hasher = Hasher { context: Context::new(&SHA256), buffer: Vec::with_capacity(BUFFER) };
    hasher.value(event, ignored);
    hasher.context.update(&hasher.buffer);
    hasher.context.finish().as_ref()[..16].try_into().expect("16 bytes")
}

const BUFFER: usize = 4096;

struct Hasher {
    context: Context,
    /// Most tokens are a few bytes, and a call to the hash for each would cost more than the hashing.
    buffer: Vec<u8>,
}

impl Hasher {
    fn value(&mut self, value: Json, ignored: &[&str]) {
        match value.kind() {
            Kind::Object => self.object(value, ignored),
            Kind::Array => {
                self.token(b'[', b"");
                value.for_each_element(|element| self.value(element, ignored));
                self.token(b']', b"");
            }
            Kind::String => self.token(b's', value.as_text().as_ref().map_or(b"", |text| text.as_bytes())),
            Kind::Null | Kind::Bool | Kind::Number => self.token(b'l', value.raw().as_bytes()),
        }
    }

    fn object(&mut self, object: Json, ignored: &[&str]) {
        let mut members = Vec::new();
        object.for_each_member(|name, value| {
            if !ignored.iter().any(|path| path.as_bytes() == name.as_bytes()) {
                members.push((name, value));
            }
        });
        // Stable, because among repeated names the order decides the meaning.
        members.sort_by(|a, b| a.0.cmp(&b.0));

        self.token(b'{', b"");
        for (name, value) in members {
            let below = ignored.iter().filter_map(|path| path.split_once('.'));
            let below: Vec<_> =
                below.filter(|(head, _)| head.as_bytes() == name.as_bytes()).map(|(_, rest)| rest).collect();
            self.token(b'k', name.as_bytes());
            self.value(value, &below);
        }
        self.token(b'}', b"");
    }

    fn token(&mut self, tag: u8, bytes: &[u8]) {
        self.buffer.push(tag);
        self.buffer.extend((bytes.len() as u32).to_be_bytes());
        if self.buffer.len() + bytes.len() < BUFFER {
            self.buffer.extend(bytes);
        } else {
            self.context.update(&self.buffer);
            self.context.update(bytes);
            self.buffer.clear();
        }
    }
}
