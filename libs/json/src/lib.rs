//! Reads a payload's JSON in place.
//!
//! A tree of `serde_json::Value` would round large numbers, refuse the lone surrogates that JavaScript senders
//! produce, and take many times the payload's size. So a [`Json`] is a slice of checked text, split on demand.

mod split;

use std::{borrow::Cow, fmt};

use serde::de::{Deserialize, Deserializer, Visitor};
use serde_json::value::RawValue;

/// How deep arrays and objects may nest. It bounds the stack and the time of whatever walks a payload.
pub const MAX_DEPTH: usize = 64;

/// Why bytes are not JSON. The text gives a place, never the payload's content.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the body is not UTF-8 at byte {0}")]
    Encoding(usize),
    #[error("the body is not JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("the body nests deeper than {MAX_DEPTH} levels")]
    Depth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

/// One JSON value, as the text that was sent.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

/// A string's content. It is UTF-8, except that a lone surrogate keeps its three bytes and so stays distinct.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Text<'a>(Cow<'a, [u8]>);

impl<'a> Json<'a> {
    pub const NULL: Json<'static> = Json("null");

    /// Checks `bytes`, passing over a byte order mark.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let text = str::from_utf8(bytes).map_err(|error| Error::Encoding(error.valid_up_to()))?;
        let raw: &RawValue = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Error::Syntax)?;
        if too_deep(raw.get()) { Err(Error::Depth) } else { Ok(Self(raw.get())) }
    }

    /// For bytes that passed [`Json::parse`] in another process. Only what could harm this one is checked again.
    pub fn reopen(bytes: &'a [u8]) -> Result<Self, Error> {
        let text = str::from_utf8(bytes).map_err(|error| Error::Encoding(error.valid_up_to()))?;
        // The full check says whether it is the depth or the syntax that is wrong.
        if too_deep(text) { Self::parse(bytes) } else { Ok(Self(text.trim_start_matches('\u{feff}').trim_ascii())) }
    }

    /// Takes back text that [`Json::raw`] gave out, without checking it again.
    #[inline]
    pub fn from_raw(raw: &'a str) -> Self {
        Self(raw)
    }

    #[inline]
    pub fn raw(self) -> &'a str {
        self.0
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self.0.as_bytes().first() {
            Some(b'{') => Kind::Object,
            Some(b'[') => Kind::Array,
            Some(b'"') => Kind::String,
            Some(b't' | b'f') => Kind::Bool,
            Some(b'n') | None => Kind::Null,
            Some(_) => Kind::Number,
        }
    }

    /// Visits an object's members in their order. Any other value has none.
    pub fn for_each_member(self, mut visit: impl FnMut(Text<'a>, Json<'a>)) {
        if self.kind() == Kind::Object {
            let mut items = split::items(self.0).map(Json);
            while let Some((name, value)) = items.next().and_then(Json::as_text).zip(items.next()) {
                visit(name, value);
            }
        }
    }

    /// Visits an array's elements in their order. Any other value has none.
    pub fn for_each_element(self, visit: impl FnMut(Json<'a>)) {
        if self.kind() == Kind::Array {
            split::items(self.0).map(Json).for_each(visit);
        }
    }

    /// Several members in one pass. A missing one reads as null; of a repeated name the last counts.
    pub fn pick<const N: usize>(self, names: [&str; N]) -> [Json<'a>; N] {
        let mut found = [Json::NULL; N];
        self.for_each_member(|name, value| {
            if let Some(index) = names.iter().position(|wanted| wanted.as_bytes() == name.as_bytes()) {
                found[index] = value;
            }
        });
        found
    }

    pub fn get(self, name: &str) -> Json<'a> {
        self.pick([name])[0]
    }

    #[inline]
    pub fn as_text(self) -> Option<Text<'a>> {
        let content = self.0.strip_prefix('"')?.strip_suffix('"')?.as_bytes();
        match content.contains(&b'\\') {
            false => Some(Text(Cow::Borrowed(content))),
            true => Text::deserialize(&mut serde_json::Deserializer::from_str(self.0)).ok(),
        }
    }

    pub fn as_bool(self) -> Option<bool> {
        self.0.parse().ok()
    }

    pub fn as_i64(self) -> Option<i64> {
        self.0.parse().ok()
    }

    /// A string, or a number with every digit: the forms that an identifier takes. An empty string is none.
    pub fn as_id(self) -> Option<String> {
        match self.kind() {
            Kind::Number => Some(self.0.to_owned()),
            _ => self.as_text().map(|text| text.to_str().into_owned()).filter(|text| !text.is_empty()),
        }
    }
}

impl Text<'_> {
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The text, with replacement characters for a lone surrogate.
    pub fn to_str(&self) -> Cow<'_, str> {
        str::from_utf8(&self.0).map_or_else(|_| String::from_utf8_lossy(&self.0), Cow::Borrowed)
    }
}

/// On text that was not checked, a bracket that closes one of the other kind counts as too deep. A walk passes over
/// such a bracket, so `[[}][[}]` and so on would take it deeper without end.
fn too_deep(text: &str) -> bool {
    if memchr::memchr2_iter(b'{', b'[', text.as_bytes()).nth(MAX_DEPTH).is_none() {
        return false;
    }
    let (mut closers, mut depth, mut in_string) = ([0; MAX_DEPTH], 0, false);
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => drop(bytes.next()),
            (b'{' | b'[', false) if depth == MAX_DEPTH => return true,
            (b'{' | b'[', false) => {
                closers[depth] = if byte == b'{' { b'}' } else { b']' };
                depth += 1;
            }
            (b'}' | b']', false) if depth == 0 || closers[depth - 1] != byte => return true,
            (b'}' | b']', false) => depth -= 1,
            _ => {}
        }
    }
    false
}

impl<'a> Deserialize<'a> for Text<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes;

        impl<'a> Visitor<'a> for Bytes {
            type Value = Text<'a>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_borrowed_bytes<E>(self, bytes: &'a [u8]) -> Result<Text<'a>, E> {
                Ok(Text(Cow::Borrowed(bytes)))
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text<'a>, E> {
                Ok(Text(Cow::Owned(bytes.to_vec())))
            }
        }

        // Asked for bytes, serde_json lets lone surrogates through.
        deserializer.deserialize_bytes(Bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_keep_every_digit() {
        let json = Json::parse(br#"{"id": 123456789012345678901234567890123456789012, "empty": ""}"#).unwrap();
        assert_eq!(json.get("id").as_id().unwrap(), "123456789012345678901234567890123456789012");
        assert_eq!(json.get("empty").as_id(), None);
        assert_eq!(json.get("missing").get("deeper").as_id(), None);
    }

    #[test]
    fn a_byte_order_mark_and_lone_surrogates_are_read() {
        let json = Json::parse(b"\xef\xbb\xbf {\"\\ud83d\": 1, \"name\": \"a\\ud83d\", \"id\": \"x\"}").unwrap();
        assert!(json.get("name").as_id().unwrap().starts_with("a\u{fffd}"));
        assert_eq!(json.get("id").as_id().unwrap(), "x");
    }

    #[test]
    fn depth_is_bounded_and_brackets_in_strings_do_not_count() {
        let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(Json::parse(nested(MAX_DEPTH).as_bytes()).is_ok());
        assert!(matches!(Json::parse(nested(MAX_DEPTH + 1).as_bytes()), Err(Error::Depth)));
        assert!(matches!(Json::parse(nested(1_000_000).as_bytes()), Err(Error::Depth)));
        assert!(Json::parse(format!(r#"["\"{}"]"#, "[".repeat(200)).as_bytes()).is_ok());
    }

    #[test]
    fn text_that_is_not_json_cannot_hide_its_depth() {
        let mismatched = format!("{}{}", "[[}]".repeat(100), "]".repeat(100));
        assert!(matches!(Json::reopen(mismatched.as_bytes()), Err(Error::Syntax(_))));

        // The depth check takes these brackets to be in a string, so a walk has to as well.
        let quoted = format!(r#"[1" {}{} "]"#, "[".repeat(100), "]".repeat(100));
        let mut kinds = Vec::new();
        Json::reopen(quoted.as_bytes()).unwrap().for_each_element(|element| kinds.push(element.kind()));
        assert_eq!(kinds, [Kind::Number, Kind::String]);
    }

    #[test]
    fn errors_do_not_quote_the_payload() {
        let error = Json::parse(br#"{"card": "4242" oops}"#).err().unwrap().to_string();
        assert!(error.contains("column 17") && !error.contains("4242"), "{error}");
    }
}
