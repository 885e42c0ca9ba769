//! Erases a person from the inbox. Their tombstone must be there first, so that nothing new about them appears.

use envelope::{DeliveryId, EventKey, SubjectKey};

use super::payloads;
use crate::{
    Error, Time, Transaction, column,
    search::{History, Periods, Search, Term},
};

/// What the inbox had about the person.
pub struct Found {
    /// Each with its ID.
    pub events: Vec<(EventKey, String)>,
    pub payloads: i64,
    pub quarantine_entries: i64,
}

pub async fn erase(tx: &mut Transaction, subject: SubjectKey) -> Result<Found, Error> {
    // Before any row is locked, as pruning does, or the two could deadlock.
    let exclusive = payloads::exclude_rewrites(tx).await?;
    let mut search = Search::new(tx, History::Inbox, &[Term::subject(subject)], (None, None), true).await?;
    let mut events = Vec::new();
    while let Some(Periods { starts, ends }) = search.next(tx).await? {
        let query = tx.query_as::<(EventKey, String, Time)>(
            "select events.* from unnest($1, $2) as period (start, finish), lateral (
                select event_key, event_id, received_at from {schema}.event_history
                where received_at >= start and received_at < finish and subject_key = $3 offset 0
            ) events",
        );
        events.extend(query.bind(starts).bind(ends).bind(subject).fetch_all(&mut **tx).await?);
    }
    let scrub = tx.query_as::<(Vec<DeliveryId>, i64)>(include_str!("../../sql/inbox/subject_scrub.sql"));
    let scrub = scrub.bind(column(&events, |event| event.0)).bind(subject).bind(column(&events, |event| event.2));
    let (deliveries, quarantine_entries) = scrub.fetch_one(&mut **tx).await?;
    let payloads = payloads::remove(tx, exclusive, &deliveries).await? as i64;
    Ok(Found { events: events.into_iter().map(|(key, id, _)| (key, id)).collect(), payloads, quarantine_entries })
}
