use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::Value;

pub(crate) const CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

/// A form as a JSON object. The values of a repeated name become a list. One that is not UTF-8 is left as it is, to be
/// quarantined: converted, it would lose bytes, and two IDs could become one.
pub(crate) fn to_json(form: &Bytes) -> Bytes {
    if percent_encoding::percent_decode(form).decode_utf8().is_err() {
        return form.clone();
    }
    let mut fields = BTreeMap::<_, Vec<_>>::new();
    form_urlencoded::parse(form).for_each(|(name, value)| fields.entry(name).or_default().push(value));
    let value =
        |mut values: Vec<_>| if values.len() == 1 { Value::from(values.remove(0)) } else { Value::from(values) };
    Value::from_iter(fields.into_iter().map(|(name, values)| (name, value(values)))).to_string().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_form_in_utf_8_is_converted() {
        assert_eq!(to_json(&"id=caf%C3%A9".into()), r#"{"id":"café"}"#);
        assert_eq!(to_json(&"id=caf%E9".into()), "id=caf%E9");
    }
}
