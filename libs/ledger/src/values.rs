//! Values on their way into PostgreSQL. One that it refused would block its whole batch for ever.

use std::borrow::Cow;

use jiff::Timestamp;
use serde_json::{Map, Value};
use sqlx::{
    Decode, Encode, Postgres, Type,
    encode::IsNull,
    error::BoxDynError,
    postgres::{PgArgumentBuffer, PgHasArrayType, PgTypeInfo, PgValueRef, types::Oid},
};

/// Text that PostgreSQL takes: it has no way to store a NUL.
pub fn clean(text: &str) -> Cow<'_, str> {
    if text.contains('\0') { text.replace('\0', "\u{fffd}").into() } else { text.into() }
}

/// The same for `jsonb`, which refuses a NUL anywhere.
pub fn clean_json(value: Value) -> Value {
    match value {
        Value::String(text) => clean(&text).into(),
        Value::Array(list) => list.into_iter().map(clean_json).collect(),
        Value::Object(members) => {
            Map::from_iter(members.into_iter().map(|(name, value)| (clean(&name).into_owned(), clean_json(value))))
                .into()
        }
        other => other,
    }
}

/// An envelope's string, in which empty means absent.
pub(crate) fn optional(text: &str) -> Option<Cow<'_, str>> {
    (!text.is_empty()).then(|| clean(text))
}

/// A reason or a destination's answer, cut to a length that suits a person and a row.
pub(crate) fn brief(text: &str) -> Cow<'_, str> {
    clean(&text[..text.floor_char_boundary(1000)])
}

/// A [`Timestamp`] as `timestamptz`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Time(pub Timestamp);

/// PostgreSQL counts microseconds from the year 2000.
const EPOCH: i64 = 946_684_800_000_000;

/// The start of the year 1. A [`Timestamp`] reaches further back than PostgreSQL does.
const EARLIEST: i64 = -62_135_596_800_000_000;

impl Type<Postgres> for Time {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1184))
    }
}

impl PgHasArrayType for Time {
    fn array_type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1185))
    }
}

impl Encode<'_, Postgres> for Time {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        Encode::<Postgres>::encode(self.0.as_microsecond().max(EARLIEST) - EPOCH, buffer)
    }
}

impl Decode<'_, Postgres> for Time {
    fn decode(value: PgValueRef) -> Result<Self, BoxDynError> {
        Ok(Self(Timestamp::from_microsecond(<i64 as Decode<Postgres>>::decode(value)?.saturating_add(EPOCH))?))
    }
}
