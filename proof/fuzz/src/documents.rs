//! JSON that is read in place says what serde_json says, at every level.

use std::fmt;

use json::{Json, Kind, MAX_DEPTH};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{senders::SENDERS, within};

pub fn seeds() -> Vec<Vec<u8>> {
    let nested = |depth| format!("{}\"[\\\"\"{}", "[".repeat(depth), "]".repeat(depth)).into_bytes();
    SENDERS.iter().map(|sender| sender.request.body.to_vec()).chain([MAX_DEPTH, MAX_DEPTH + 1].map(nested)).collect()
}

pub fn check(input: &[u8]) {
    let limit = 1024 + 4 * input.len();
    let parsed = within(limit, || Json::parse(input)).ok();
    let expected = reference(input);
    assert_eq!(parsed.map(Json::raw), expected.map(RawValue::get));
    if let Some((json, expected)) = parsed.zip(expected) {
        compare(json, expected);
        assert_eq!(Json::reopen(input).ok().map(Json::raw), Some(json.raw()));
    }
    // What `reopen` takes may be nonsense, but walking it must be safe.
    if let Ok(json) = Json::reopen(input) {
        assert!(within(limit, || walk(json)) <= MAX_DEPTH, "a walk goes deeper than the limit");
    }
}

/// The document as serde_json reads it, if it is one that hooklatch should take.
pub fn reference(input: &[u8]) -> Option<&RawValue> {
    let document = serde_json::from_str(str::from_utf8(input).ok()?.trim_start_matches('\u{feff}')).ok()?;
    fits(document, MAX_DEPTH).then_some(document)
}

fn fits(value: &RawValue, levels: usize) -> bool {
    !value.get().starts_with(['[', '{']) || levels > 0 && children(value).iter().all(|child| fits(child, levels - 1))
}

/// An array's elements, or an object's names and values in turn. Repeated names are kept.
pub fn children(value: &RawValue) -> Vec<&RawValue> {
    struct Members;

    impl<'a> Visitor<'a> for Members {
        type Value = Vec<&'a RawValue>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            let mut found = Vec::new();
            while let Some((name, value)) = map.next_entry::<&RawValue, _>()? {
                found.extend([name, value]);
            }
            Ok(found)
        }
    }

    match value.get().as_bytes()[0] {
        b'[' => serde_json::from_str(value.get()).unwrap(),
        b'{' => serde_json::Deserializer::from_str(value.get()).deserialize_map(Members).unwrap(),
        _ => Vec::new(),
    }
}

fn compare(json: Json, expected: &RawValue) {
    let text = expected.get();
    assert_eq!(json.raw(), text);
    let (mut members, mut elements, children) = (Vec::new(), Vec::new(), children(expected));
    json.for_each_member(|name, value| members.push((name, value)));
    json.for_each_element(|element| elements.push(element));
    assert_eq!(2 * members.len() + elements.len(), children.len());

    elements.into_iter().zip(&children).for_each(|(element, expected)| compare(element, expected));
    for ((name, value), expected) in members.iter().zip(children.chunks(2)) {
        compare_text(name.as_bytes(), expected[0]);
        compare(*value, expected[1]);
    }
    if let Some(name) = members.first().and_then(|(name, _)| str::from_utf8(name.as_bytes()).ok()) {
        let (_, last) = members.iter().rfind(|(other, _)| other.as_bytes() == name.as_bytes()).unwrap();
        assert_eq!(json.get(name).raw(), last.raw());
    }
    match json.kind() {
        Kind::String => compare_text(json.as_text().unwrap().as_bytes(), expected),
        Kind::Bool => assert_eq!(json.as_bool(), Some(serde_json::from_str(text).unwrap())),
        Kind::Null => assert_eq!(text, "null"),
        // serde_json reads `-0` as a float.
        Kind::Number if text == "-0" => assert_eq!(json.as_i64(), Some(0)),
        Kind::Number => assert_eq!(json.as_i64(), serde_json::from_str(text).ok()),
        Kind::Array | Kind::Object => assert_eq!(json.as_id(), None),
    }
}

/// A string with a lone surrogate is not UTF-8 on either side.
fn compare_text(content: &[u8], expected: &RawValue) {
    assert_eq!(str::from_utf8(content).ok(), serde_json::from_str::<String>(expected.get()).ok().as_deref());
}

/// Reads every value, and gives how deep the arrays and objects nest.
fn walk(json: Json) -> usize {
    let mut deepest = 0;
    json.for_each_member(|_, value| deepest = deepest.max(walk(value)));
    json.for_each_element(|element| deepest = deepest.max(walk(element)));
    json.as_text();
    deepest + usize::from(matches!(json.kind(), Kind::Array | Kind::Object))
}
