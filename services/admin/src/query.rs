//! What lists have in common: times, pages, and conditions that are there only if they were asked for.

use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};
use sqlx::{Postgres, QueryBuilder};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use crate::{Error, Result};

/// A time in RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, sqlx::Type, ToSchema)]
#[sqlx(transparent)]
#[schema(value_type = String, format = DateTime)]
pub struct At(pub ledger::Time);

impl From<Timestamp> for At {
    fn from(time: Timestamp) -> Self {
        Self(ledger::Time(time))
    }
}

impl At {
    pub fn time(self) -> Timestamp {
        self.0.0
    }

    /// How long ago, such as `2h`, or a date or time, in UTC unless it has an offset.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let ago = || Timestamp::now().checked_sub(humantime::parse_duration(text).ok()?).ok();
        let in_utc = || Some(text.parse::<DateTime>().ok()?.in_tz("UTC").ok()?.timestamp());
        let time = text.parse().ok().or_else(in_utc).or_else(ago).map(Self::from);
        time.ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not a time; write one such as 2h, 7d, 2026-09-21 or 2026-09-21T14:00:00Z"
            ))
        })
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` for the next page, if there may be one.
    pub next: Option<String>,
    /// The ledgers that could not be read, whose items are missing.
    #[serde(default)]
    pub unreachable: Vec<String>,
}

impl<T> Page<T> {
    /// `items` are in the order of `place`, newest first.
    pub(crate) fn of(mut items: Vec<T>, limit: i64, place: impl Fn(&T) -> (At, Uuid)) -> Self {
        items.truncate(limit as usize);
        let next = items.last().filter(|_| items.len() as i64 == limit).map(place);
        Self {
            next: next.map(|(at, key)| format!("{}_{key}", at.time().as_microsecond())),
            items,
            unreachable: Vec::new(),
        }
    }
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct Paging {
    pub cursor: Option<String>,
    pub limit: Option<i64>,
}

pub(crate) fn limit(asked: Option<i64>) -> i64 {
    asked.unwrap_or(50).clamp(1, 500)
}

/// The last item of the page before.
pub(crate) fn place(cursor: Option<&str>) -> Result<Option<(At, Uuid)>> {
    let parse = |cursor: &str| {
        let (at, key) = cursor.split_once('_')?;
        Some((At::from(Timestamp::from_microsecond(at.parse().ok()?).ok()?), key.parse::<Uuid>().ok()?))
    };
    cursor
        .map(|cursor| parse(cursor).ok_or_else(|| Error::Invalid("this is not a cursor that a list gave".into())))
        .transpose()
}

/// A statement that ends in a `where`. Only the conditions that apply are added, so that each can use its index.
pub(crate) struct Conditions(pub QueryBuilder<Postgres>);

impl Conditions {
    pub fn new(sql: &'static str, schema: &str) -> Self {
        Self(QueryBuilder::new(sql.replace("{schema}", schema)))
    }

    /// `template` has one `?`.
    pub fn and<T: for<'t> sqlx::Encode<'t, Postgres> + sqlx::Type<Postgres>>(
        &mut self,
        template: &str,
        value: Option<T>,
    ) -> &mut Self {
        if let Some((value, (before, after))) = value.zip(template.split_once('?')) {
            self.0.push(" and ").push(before).push_bind(value).push(after);
        }
        self
    }

    pub fn equals(&mut self, column: &str, value: Option<&str>) -> &mut Self {
        self.and(&format!("{column} = ?"), value.map(|value| ledger::clean(value).into_owned()))
    }

    /// Ends the statement with the page that comes after `cursor`, newest first.
    pub fn page(&mut self, columns: (&str, &str), cursor: Option<&str>, limit: i64) -> Result<()> {
        self.beyond(columns, place(cursor)?, true, limit);
        Ok(())
    }

    /// The same in either direction.
    pub fn beyond(&mut self, (time, key): (&str, &str), place: Option<(At, Uuid)>, is_newest_first: bool, limit: i64) {
        let (sign, direction) = if is_newest_first { ("<", "desc") } else { (">", "asc") };
        if let Some((at, last)) = place {
            self.and(&format!("{time} {sign}= ?"), Some(at));
            self.0.push(format!(" and ({time}, {key}) {sign} (")).push_bind(at).push(", ").push_bind(last).push(")");
        }
        self.0.push(format!(" order by {time} {direction}, {key} {direction} limit {limit}"));
    }

    /// Not prepared: the best plan depends on the values.
    pub async fn fetch<T>(mut self, tx: &mut ledger::Transaction) -> Result<Vec<T>>
    where
        T: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow> + Send + Unpin,
    {
        Ok(self.0.build_query_as().persistent(false).fetch_all(&mut **tx).await?)
    }
}

/// Why a change is made. Every change needs one.
pub(crate) fn note(text: &str) -> Result<&str> {
    Some(text.trim())
        .filter(|text| !text.is_empty())
        .ok_or_else(|| Error::Invalid("a change needs a note that says why".into()))
}
