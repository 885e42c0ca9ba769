//! Finds rows of history: events by their key, ID, object, subject, account, type or source, and actions by their key.
//!
//! An index for each of those would cost a claim more than all else that it does. Instead a claim adds one row, which says
//! in which seconds each term occurred, and such rows are later sorted in bulk. A search asks for the seconds that have its
//! term, and reads only the rows of those. Terms are hashed, so the search must still compare each row.

use envelope::{EventKey, Key, SubjectKey};
use jiff::Timestamp;

use crate::{Error, Statement, Time, Transaction, clean};

/// The most seconds that one step of a search takes.
const STEP: i64 = 1000;

/// Stored hashes are made from these numbers, so they must never change.
#[derive(Clone, Copy)]
pub enum Field {
    EventId = 1,
    ObjectId = 2,
    Subject = 3,
    Account = 4,
    Type = 5,
    Source = 6,
    Key = 7,
    Cause = 8,
}

#[derive(Clone, Copy)]
pub struct Term(i32);

impl Term {
    pub fn text(field: Field, value: &str) -> Self {
        Self::new(field, clean(value).as_bytes())
    }

    pub fn subject(subject: SubjectKey) -> Self {
        Self::new(Field::Subject, subject.as_bytes())
    }

    pub fn key(key: Key) -> Self {
        Self::new(Field::Key, key.as_bytes())
    }

    /// The term of the facts that this event has caused.
    pub fn cause(event: EventKey) -> Self {
        Self::new(Field::Cause, event.as_bytes())
    }

    fn new(field: Field, value: &[u8]) -> Self {
        let mut hash = crc32fast::Hasher::new_with_initial(field as u32);
        hash.update(value);
        Self(hash.finalize() as i32)
    }
}

/// An entry has 32 bits for its second, which reach from 1970 to 2106.
fn second(time: Timestamp) -> i64 {
    time.as_second().clamp(0, u32::MAX.into())
}

pub(crate) fn add(write: &mut Statement, terms: impl Iterator<Item = (Term, Timestamp)>) {
    let mut entries = Vec::from_iter(terms.map(|(Term(hash), at)| i64::from(hash) << 32 | second(at)));
    entries.sort_unstable();
    entries.dedup();
    let seconds = || entries.iter().map(|entry| i64::from(*entry as u32));
    if let Some((first, last)) = seconds().min().zip(seconds().max()) {
        write.with("terms as (insert into {schema}.new_search_terms (first_second, last_second, size, entries) values ($1, $2, $3, $4))");
        write.bind(first).bind(last).bind(entries.len() as i32).bind(entries);
    }
}

/// Sorts the newest entries in, if there are enough of them, and gives whether there were.
pub async fn sort(tx: &mut Transaction, now: Timestamp) -> Result<bool, Error> {
    let sort = tx.query(include_str!("../sql/terms_sort.sql")).bind(Time(now));
    Ok(sort.execute(&mut **tx).await?.rows_affected() > 0)
}

/// Times in which to look for rows, each from its start to just before its end, in the order of the search.
#[derive(Default)]
pub struct Periods {
    pub starts: Vec<Time>,
    pub ends: Vec<Time>,
}

/// An inbox's terms are noted for when the event was received, and an effect's for when the row was filed.
pub enum History {
    Inbox,
    Effect,
}

/// Goes through the times that may have a row with one of some terms.
pub struct Search {
    hashes: Vec<i64>,
    is_newest_first: bool,
    /// The seconds that are left, both included.
    first: i64,
    last: i64,
    /// How many seconds the next step covers. It grows while little is found, so that a rare term takes few steps, and a
    /// common one is not read to its end for the sake of one page.
    width: i64,
}

impl Search {
    /// Without a term, it finds the whole time.
    pub async fn new(
        tx: &mut Transaction,
        history: History,
        terms: &[Term],
        (since, until): (Option<Timestamp>, Option<Timestamp>),
        is_newest_first: bool,
    ) -> Result<Self, Error> {
        let extent = tx.query_as(match history {
            History::Inbox => "select min(received_at), max(received_at) from {schema}.event_history",
            History::Effect => "select min(filed_at), max(filed_at) from {schema}.history",
        });
        let (oldest, newest): (Option<Time>, Option<Time>) = extent.fetch_one(&mut **tx).await?;
        let first = oldest.map_or(i64::MAX, |oldest| second(oldest.0.max(since.unwrap_or(Timestamp::MIN))));
        let last = newest.map_or(0, |newest| second(newest.0.min(until.unwrap_or(Timestamp::MAX))));
        Ok(Self { hashes: terms.iter().map(|term| term.0.into()).collect(), is_newest_first, first, last, width: 3600 })
    }

    pub async fn next(&mut self, tx: &mut Transaction) -> Result<Option<Periods>, Error> {
        if self.hashes.is_empty() && self.first <= self.last {
            let whole = (std::mem::replace(&mut self.first, i64::MAX), self.last);
            return Ok(Some(periods(&[whole])));
        }
        while self.first <= self.last {
            let (from, to, sign) = match self.is_newest_first {
                true => (self.first.max(self.last - self.width), self.last, -1_i64),
                false => (self.first, self.last.min(self.first + self.width), 1),
            };
            let find = tx.query_scalar::<Vec<i64>>(include_str!("../sql/terms_find.sql")).bind(&self.hashes);
            let seconds = find.bind(from).bind(to).bind(sign).bind(STEP).fetch_one(&mut **tx).await?;
            let stopped_at = seconds.last().copied().filter(|_| seconds.len() == STEP as usize);
            match self.is_newest_first {
                true => self.last = stopped_at.unwrap_or(from) - 1,
                false => self.first = stopped_at.unwrap_or(to) + 1,
            }
            self.width = if stopped_at.is_some() { (self.width / 2).max(STEP) } else { self.width * 16 }.min(1 << 32);
            if !seconds.is_empty() {
                let run = |run: &[i64]| (run[0].min(run[run.len() - 1]), run[0].max(run[run.len() - 1]));
                return Ok(Some(periods(&Vec::from_iter(seconds.chunk_by(|a, b| a + sign == *b).map(run)))));
            }
        }
        Ok(None)
    }
}

fn periods(seconds: &[(i64, i64)]) -> Periods {
    let time = |second| Time(Timestamp::from_second(second).unwrap_or_default());
    let (starts, ends) = seconds.iter().map(|(first, last)| (time(*first), time(last + 1))).unzip();
    Periods { starts, ends }
}
