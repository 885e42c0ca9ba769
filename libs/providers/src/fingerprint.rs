//! A hash of what an event says, blind to whitespace, key order and the spelling of escapes.

use json::{Json, Kind, Text};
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
    let (context, members) = (Context::new(&SHA256), Vec::with_capacity(64));
    let mut hasher = Hasher { context, buffer: [0; BUFFER], buffered: 0, members };
    hasher.value(event, ignored);
    hasher.context.update(&hasher.buffer[..hasher.buffered]);
    hasher.context.finish().as_ref()[..16].try_into().expect("16 bytes")
}

const BUFFER: usize = 1024;

struct Hasher<'a> {
    context: Context,
    /// Most tokens are a few bytes, and a call to the hash for each would cost more than the hashing.
    buffer: [u8; BUFFER],
    buffered: usize,
    /// Those of the objects that are open, the innermost last.
    members: Vec<(Text<'a>, Json<'a>)>,
}

impl<'a> Hasher<'a> {
    fn value(&mut self, value: Json<'a>, ignored: &[&str]) {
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

    fn object(&mut self, object: Json<'a>, ignored: &[&str]) {
        let outer = self.members.len();
        object.for_each_member(|name, value| {
            if !ignored.iter().any(|path| path.as_bytes() == name.as_bytes()) {
                self.members.push((name, value));
            }
        });
        // Stable, because among repeated names the order decides the meaning.
        self.members[outer..].sort_by(|a, b| a.0.cmp(&b.0));

        self.token(b'{', b"");
        let nested = Vec::from_iter(ignored.iter().filter_map(|path| path.split_once('.')));
        for place in outer..self.members.len() {
            let (name, value) = self.members[place].clone();
            let below = nested.iter().filter(|(head, _)| head.as_bytes() == name.as_bytes()).map(|(_, rest)| *rest);
            self.token(b'k', name.as_bytes());
            self.value(value, &Vec::from_iter(below));
        }
        self.members.truncate(outer);
        self.token(b'}', b"");
    }

    #[inline]
    fn token(&mut self, tag: u8, bytes: &[u8]) {
        let [a, b, c, d] = (bytes.len() as u32).to_be_bytes();
        self.write(&[tag, a, b, c, d]);
        self.write(bytes);
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        match self.buffer.get_mut(self.buffered..self.buffered + bytes.len()) {
            Some(room) => {
                room.copy_from_slice(bytes);
                self.buffered += bytes.len();
            }
            None => {
                self.context.update(&self.buffer[..std::mem::take(&mut self.buffered)]);
                self.context.update(bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected value was computed apart from this code, with Python's hashlib.
    #[test]
    fn the_hash_never_changes() {
        let text = format!(r#"{{"z": [1, {{"seen": 2, "b": null}}], "\u0061": "{}", "seen": true}}"#, "x".repeat(2000));
        assert_eq!(
            hex::encode(of_identity(Json::parse(text.as_bytes()).unwrap(), &["z.seen"])),
            "77fa467b4838799a2c81bf96b111eed6"
        );
    }
}
