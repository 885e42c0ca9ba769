//! The inbox's envelopes. Those that are claimed together share a row, and are compressed together.
//!
//! A delivery's ID begins with its time. A row holds deliveries of one period of about a second, and is indexed by the
//! lowest of them. So one short range of the index finds any delivery, and the same index serves to prune by age.

use std::collections::HashMap;

use envelope::{Bundle, Bytes, DeliveryId, Envelope, Message};
use jiff::Timestamp;
use uuid::{Builder, Uuid};

use crate::{Error, Statement, Transaction, column};

/// Reading or erasing one envelope opens its whole row. Beyond this size, a row hardly compresses any better.
const FULL: usize = Bundle::FULL / 2;

/// Rows for each pruning.
const BATCH: i64 = 200;

/// The lowest ID of the delivery's period. An ID's first 48 bits are milliseconds.
fn period(delivery: DeliveryId) -> Uuid {
    Uuid::from_u128(delivery.as_u128() >> 90 << 90)
}

pub(super) fn add(write: &mut Statement, deliveries: &[&Envelope]) {
    let encoded = column(deliveries, |delivery| (delivery.delivery(), delivery.encode_to_vec()));
    insert(write, rows(encoded));
}

/// Groups encoded envelopes into rows.
fn rows(mut envelopes: Vec<(DeliveryId, Vec<u8>)>) -> Vec<Vec<(DeliveryId, Vec<u8>)>> {
    envelopes.sort_by_key(|(delivery, _)| *delivery);
    let (mut rows, mut size) = (Vec::<Vec<(DeliveryId, _)>>::new(), 0);
    for (delivery, bytes) in envelopes {
        size += bytes.len();
        match rows.last_mut().filter(|row| size <= FULL && period(row[0].0) == period(delivery)) {
            Some(row) => row.push((delivery, bytes)),
            None => {
                size = bytes.len();
                rows.push(vec![(delivery, bytes)]);
            }
        }
    }
    rows
}

fn insert(write: &mut Statement, rows: Vec<Vec<(DeliveryId, Vec<u8>)>>) {
    if rows.is_empty() {
        return;
    }
    let (mut deliveries, mut starts, mut ends, mut bundles) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for row in rows {
        starts.push(deliveries.len() as i32 + 1);
        deliveries.extend(row.iter().map(|(delivery, _)| *delivery));
        ends.push(deliveries.len() as i32);
        bundles.push(Bundle::seal(row.into_iter().map(|(_, bytes)| bytes.into()).collect()));
    }
    write.with(include_str!("../../sql/inbox/payloads_add.sql")).bind(deliveries).bind(starts).bind(ends).bind(bundles);
}

/// Nothing if it has expired or was erased.
pub async fn get(tx: &mut Transaction, delivery: DeliveryId) -> Result<Option<Envelope>, Error> {
    Reader::default().get(tx, delivery).await
}

/// Keeps the last row open, which in the order of time most often has the next delivery too.
#[derive(Default)]
pub struct Reader(HashMap<DeliveryId, Bytes>);

impl Reader {
    pub async fn get(&mut self, tx: &mut Transaction, delivery: DeliveryId) -> Result<Option<Envelope>, Error> {
        if !self.0.contains_key(&delivery) {
            let query = tx.query_as::<(Vec<DeliveryId>, Vec<u8>)>(concat!(
                "select deliveries, bundle ",
                include_str!("../../sql/inbox/payloads_find.sql")
            ));
            let row = query.bind(period(delivery)).bind(delivery).fetch_optional(&mut **tx).await?;
            let (deliveries, bundle) = row.unwrap_or_default();
            self.0 = deliveries.into_iter().zip(Bundle::open(bundle.into()).unwrap_or_default()).collect();
        }
        Ok(self.0.get(&delivery).and_then(|bytes| Envelope::open(bytes.clone()).ok()))
    }
}

pub async fn exists(tx: &mut Transaction, delivery: DeliveryId) -> Result<bool, Error> {
    let query =
        tx.query_scalar(concat!("select exists (select ", include_str!("../../sql/inbox/payloads_find.sql"), ")"));
    Ok(query.bind(period(delivery)).bind(delivery).fetch_one(&mut **tx).await?)
}

/// Gives how many of the deliveries had a payload.
pub async fn remove(tx: &mut Transaction, _: Exclusive, deliveries: &[DeliveryId]) -> Result<usize, Error> {
    let mut removed = 0;
    // A few at a time, as each brings its whole row into memory.
    for deliveries in deliveries.chunks(BATCH as usize) {
        let take = tx.query_as::<(Vec<DeliveryId>, Option<Vec<u8>>)>(include_str!("../../sql/inbox/payloads_take.sql"));
        let take = take.bind(column(deliveries, |delivery| period(*delivery))).bind(deliveries);
        for (mut kept, bundle) in take.fetch_all(&mut **tx).await? {
            let count = kept.len();
            kept.retain(|delivery| !deliveries.contains(delivery));
            removed += count - kept.len();
            put_back(tx, bundle, &kept).await?;
        }
    }
    Ok(removed)
}

/// Removes some of those that were received `before`, and gives whether there may be more.
pub(crate) async fn prune(tx: &mut Transaction, before: Timestamp) -> Result<bool, Error> {
    exclude_rewrites(tx).await?;
    let oldest = Builder::from_unix_timestamp_millis(before.as_millisecond().max(0) as u64, &[0; 10]).into_uuid();
    let prune = tx.query_as::<(Vec<DeliveryId>, Option<Vec<u8>>)>(include_str!("../../sql/inbox/payloads_prune.sql"));
    let rows = prune.bind(oldest).bind(BATCH).fetch_all(&mut **tx).await?;
    let has_more = rows.len() == BATCH as usize;
    for (kept, bundle) in rows {
        put_back(tx, bundle, &kept).await?;
    }
    Ok(has_more)
}

/// Shows that [`exclude_rewrites`] was called.
pub struct Exclusive(());

/// A row is rewritten by deleting it and inserting what stays. A rival would not see that new row, and so would leave
/// in it what it had come to erase. Claims and readers do not wait for this lock.
pub async fn exclude_rewrites(tx: &mut Transaction) -> Result<Exclusive, Error> {
    tx.query("select pg_advisory_xact_lock('{schema}.payloads'::regclass::oid::bigint)").execute(&mut **tx).await?;
    Ok(Exclusive(()))
}

/// Stores again those envelopes of a deleted row that are to be `kept`.
async fn put_back(tx: &mut Transaction, bundle: Option<Vec<u8>>, kept: &[DeliveryId]) -> Result<(), Error> {
    let Some(bundle) = bundle else { return Ok(()) };
    let keep = |bytes: Bytes| {
        let delivery = Envelope::open(bytes.clone()).ok()?.delivery();
        kept.contains(&delivery).then(|| (delivery, bytes.into()))
    };
    let envelopes = Bundle::open(bundle.into()).map_err(|error| sqlx::Error::Decode(error.into()))?;
    let mut write = Statement::default();
    insert(&mut write, rows(envelopes.into_iter().filter_map(keep).collect()));
    write.fetch(tx).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_ends_with_its_period_or_when_it_is_full() {
        let envelope = |(milliseconds, size)| {
            (Builder::from_unix_timestamp_millis(milliseconds, &[7; 10]).into_uuid().into(), vec![0; size])
        };
        let envelopes = [(1024, 3), (0, 1), (1023, 2), (1025, FULL), (1026, 4), (1027, 5)].map(envelope);
        let sizes = |row: Vec<(DeliveryId, Vec<u8>)>| column(&row, |(_, bytes)| bytes.len());
        let rows = Vec::from_iter(rows(envelopes.into()).into_iter().map(sizes));
        assert_eq!(rows, [vec![1, 2], vec![3], vec![FULL], vec![4, 5]]);
    }
}
