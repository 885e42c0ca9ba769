use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::Value;

pub(crate) const CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

/// A form as a JSON object. The values of a repeated name become a list.
pub(crate) fn to_json(form: &[u8]) -> Bytes {
    let mut fields = BTreeMap::<_, Vec<_>>::new();
    form_urlencoded::parse(form).for_each(|(name, value)| fields.entry(name).or_default().push(value));
    let value =
        |mut values: Vec<_>| if values.len() == 1 { Value::from(values.remove(0)) } else { Value::from(values) };
    Value::from_iter(fields.into_iter().map(|(name, values)| (name, value(values)))).to_string().into()
}
