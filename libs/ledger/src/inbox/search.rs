//! The inbox's terms in the search index.

use std::{borrow::Cow, collections::HashSet};

use envelope::{Envelope, EventKey, SubjectKey};
use jiff::Timestamp;
use serde::Deserialize;

use crate::{
    Error, Statement, Transaction, clean,
    search::{self, Field, History, Periods, Search, Term},
    values::optional,
};

/// What an event can be found by.
#[derive(Deserialize)]
pub(crate) struct Searchable<'a> {
    received_at: Timestamp,
    event_key: EventKey,
    event_id: Cow<'a, str>,
    object_id: Option<Cow<'a, str>>,
    subject_key: Option<SubjectKey>,
    cause_key: Option<EventKey>,
    account: Option<Cow<'a, str>>,
    event_type: Option<Cow<'a, str>>,
    source: Cow<'a, str>,
}

impl<'a> Searchable<'a> {
    pub fn of(event: &'a Envelope, is_erased: bool) -> Self {
        Self {
            received_at: event.received(),
            event_key: event.key().unwrap_or_default(),
            event_id: (&event.event_id).into(),
            object_id: optional(&event.object_id).filter(|_| !is_erased),
            subject_key: event.subject(),
            cause_key: event.cause_key(),
            account: optional(&event.account),
            event_type: optional(&event.event_type),
            source: (&event.source).into(),
        }
    }
}

pub(crate) fn add<'a>(write: &mut Statement, events: impl Iterator<Item = Searchable<'a>>) {
    let terms = |event: Searchable<'a>| {
        let texts = [
            (Field::EventId, Some(event.event_id)),
            (Field::ObjectId, event.object_id),
            (Field::Account, event.account),
            (Field::Type, event.event_type),
            (Field::Source, Some(event.source)),
        ];
        let terms = texts.into_iter().filter_map(|(field, text)| Some(Term::text(field, &text?)));
        let terms = terms.chain(event.subject_key.map(Term::subject)).chain([Term::key(*event.event_key)]);
        terms.chain(event.cause_key.map(Term::cause)).map(move |term| (term, event.received_at))
    };
    search::add(write, events.flat_map(terms));
}

/// Which of these IDs an event of the source has.
pub async fn known_ids(tx: &mut Transaction, source: &str, ids: &[&str]) -> Result<HashSet<String>, Error> {
    if ids.is_empty() {
        return Ok(HashSet::new());
    }
    let (terms, mut known) = (Vec::from_iter(ids.iter().map(|id| Term::text(Field::EventId, id))), HashSet::new());
    let mut search = Search::new(tx, History::Inbox, &terms, (None, None), true).await?;
    while let Some(Periods { starts, ends }) = search.next(tx).await? {
        let query = tx.query_scalar::<String>(
            "select event_id from unnest($1, $2) as period (start, finish), lateral (
                select event_id from {schema}.event_history
                where received_at >= start and received_at < finish and source = $3 and event_id = any ($4) offset 0
            ) events",
        );
        let query = query.bind(starts).bind(ends).bind(source).bind(crate::column(ids, |id| clean(id)));
        known.extend(query.fetch_all(&mut **tx).await?);
    }
    Ok(known)
}
