//! Shows a payload to MiniJinja without building a tree of it: a rule reads a few fields of a large event.

use std::{
    collections::BTreeSet,
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use json::{Json, Kind};
use minijinja::{
    Value,
    value::{Enumerator, Object, ObjectRepr},
};

/// How JSON's null appears.
#[derive(Clone, Copy)]
pub(crate) enum Nulls {
    Kept,
    /// For text and keys. Otherwise `name | upper` or `a ~ b` would quietly spell a null out as a word.
    Undefined,
}

/// A part of a payload's text.
#[derive(Clone)]
pub(crate) struct Span {
    text: Arc<str>,
    range: Range<usize>,
    nulls: Nulls,
}

impl Span {
    pub fn whole(text: Arc<str>, nulls: Nulls) -> Self {
        Self { range: 0..text.len(), text, nulls }
    }

    pub fn value(self) -> Value {
        let json = self.json();
        match (json.kind(), self.nulls) {
            (Kind::Null, Nulls::Kept) => Value::from(()),
            (Kind::Null, Nulls::Undefined) => Value::UNDEFINED,
            (Kind::Bool, _) => Value::from(json.as_bool()),
            (Kind::Number, _) => number(json.raw()),
            (Kind::String, _) => json.as_text().map_or(Value::UNDEFINED, |text| Value::from(&*text.to_str())),
            (Kind::Array, _) => Value::from_object(Array(self, OnceLock::new())),
            (Kind::Object, _) => Value::from_object(Map(self, OnceLock::new())),
        }
    }

    fn json(&self) -> Json<'_> {
        Json::from_raw(&self.text[self.range.clone()])
    }

    fn child(&self, json: Json) -> Child {
        let start = json.raw().as_ptr().addr() - self.text.as_ptr().addr();
        Child(start..start + json.raw().len(), OnceLock::new())
    }

    fn open(&self, child: &Child) -> Value {
        child.1.get_or_init(|| self.at(child)).clone()
    }

    fn at(&self, child: &Child) -> Value {
        Span { range: child.0.clone(), ..self.clone() }.value()
    }
}

/// Where `value` stands in its payload, if it is one of the payload's own lists.
pub(crate) fn list_range(value: &Value) -> Option<Range<usize>> {
    Some(value.downcast_object_ref::<Array>()?.0.range.clone())
}

/// The text of the first elements, if `list` is one of a payload's own lists. Numbers then keep their digits as they were sent.
pub(crate) fn raw_elements(list: &Value, most: usize) -> Option<Vec<Arc<str>>> {
    let (Array(span, _), mut elements) = (list.downcast_object_ref()?, Vec::new());
    span.json().for_each_element(|element| elements.extend((elements.len() < most).then(|| element.raw().into())));
    Some(elements)
}

/// Visits the elements of a list. Those of a payload are not kept open afterwards, as a rule's lookups are, so that walking
/// through a large one takes little memory.
pub(crate) fn for_each_element(list: &Value, mut visit: impl FnMut(Value)) {
    match list.downcast_object_ref::<Array>() {
        Some(Array(span, _)) => span.json().for_each_element(|element| visit(span.at(&span.child(element)))),
        None => list.try_iter().into_iter().flatten().for_each(visit),
    }
}

/// The same for one member of an object.
pub(crate) fn member(object: &Value, name: &Value) -> Value {
    let of_payload =
        object.downcast_object_ref::<Map>().and_then(|map| Some(map.0.at(map.members().get(name.as_str()?)?)));
    of_payload.or_else(|| object.get_item(name).ok()).unwrap_or_default()
}

/// An integer keeps every digit: past 128 bits, as text.
fn number(text: &str) -> Value {
    if text.contains(['.', 'e', 'E']) {
        // A decimal with more digits than a float holds stays text too.
        let is_exact = |float: &f64| text.bytes().filter(u8::is_ascii_digit).count() <= 15 || float.to_string() == text;
        return text
            .parse::<f64>()
            .ok()
            .filter(|float| float.is_finite() && is_exact(float))
            .map_or_else(|| text.into(), Value::from);
    }
    let wide = || text.parse::<i128>().map_or_else(|_| text.into(), Value::from);
    text.parse::<i64>().map_or_else(|_| wide(), Value::from)
}

struct Child(Range<usize>, OnceLock<Value>);

struct Map(Span, OnceLock<Members>);

/// All names share one string: a rule reads two or three of an object's dozens.
struct Members {
    names: String,
    /// By the length of the name and then by the name, which settles most comparisons without reading it.
    sorted: Vec<(Range<usize>, Child)>,
}

impl Members {
    fn of(object: &Span) -> Self {
        let room = object.range.len().min(2048) / 32;
        let (mut names, mut sorted) = (String::with_capacity(room * 16), Vec::with_capacity(room));
        object.json().for_each_member(|name, value| {
            let start = names.len();
            names.push_str(&name.to_str());
            sorted.push((start..names.len(), object.child(value)));
        });
        sorted.sort_by(|(a, _), (b, _)| a.len().cmp(&b.len()).then_with(|| names[a.clone()].cmp(&names[b.clone()])));
        Self { names, sorted }
    }

    /// Of a repeated name, the last.
    fn get(&self, name: &str) -> Option<&Child> {
        let end = self.sorted.partition_point(|(own, _)| (own.len(), &self.names[own.clone()]) <= (name.len(), name));
        self.sorted[..end].last().filter(|(own, _)| self.names[own.clone()] == *name).map(|(_, child)| child)
    }
}

impl Map {
    fn members(&self) -> &Members {
        self.1.get_or_init(|| Members::of(&self.0))
    }
}

impl Object for Map {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        // "Not found" rather than an undefined value, so that MiniJinja's error names the field.
        Some(self.0.open(self.members().get(key)?)).filter(|value| !value.is_undefined())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let Members { names, sorted } = self.members();
        let names = BTreeSet::from_iter(sorted.iter().map(|(name, _)| &names[name.clone()]));
        Enumerator::Values(names.into_iter().map(Value::from).collect())
    }
}

struct Array(Span, OnceLock<Vec<Child>>);

impl Array {
    fn elements(&self) -> &[Child] {
        self.1.get_or_init(|| {
            let mut elements = Vec::new();
            self.0.json().for_each_element(|value| elements.push(self.0.child(value)));
            elements
        })
    }
}

impl Object for Array {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        Some(self.0.open(self.elements().get(index.as_usize()?)?))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.elements().len())
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<object>")
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<array>")
    }
}
