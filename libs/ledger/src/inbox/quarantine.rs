//! What a person decides about a quarantined delivery.

use envelope::{DeliveryId, EventKey, Key};

use crate::{Error, Transaction};

/// The words for the two decisions.
pub const KEEP: &str = "keep-first";
pub const ACCEPT: &str = "accept-second";

pub struct Closed {
    /// The key and slot of the event that the delivery is a version of, unless it was unusable.
    pub event: Option<(EventKey, Key)>,
}

/// Closes the entry if it is open. With `accept`, its version becomes the event's.
pub async fn close(tx: &mut Transaction, id: DeliveryId, accept: bool) -> Result<Option<Closed>, Error> {
    let close = tx.query_as::<(Option<EventKey>, Option<Key>, Key)>(
        "update {schema}.quarantine set closed_at = now() where delivery_id = $1 and closed_at is null
         returning event_key, {schema}.slot(event_id, event_key), fingerprint",
    );
    let Some((key, slot, fingerprint)) = close.bind(id).fetch_optional(&mut **tx).await? else { return Ok(None) };
    if accept {
        let accept = tx.query(
            "update {schema}.event_history set accepted_id = $2, fingerprint = $3
             where event_key = $1 and received_at = (select received_at from {schema}.keys where slot = $4)",
        );
        accept.bind(key).bind(id).bind(fingerprint).bind(slot).execute(&mut **tx).await?;
    }
    Ok(Some(Closed { event: key.zip(slot) }))
}
