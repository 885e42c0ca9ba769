//! Where a key is in the table `keys`.
//!
//! Keys are hashes, so in an index of them each new one would go to another page, and that is most of what a claim costs.
//! But most providers' event IDs begin with the time. So a key that is made from an event's ID is stored with a piece of
//! that ID in the place of its first six bytes, and new keys share a few pages. The other 80 bits tell them apart.

use std::collections::HashSet;

use envelope::Key;
use machine::Origin;

use crate::{Error, Transaction};

/// The function `slot` in the journal's migrations gives the same. The piece leaves out a beginning such as `evt_`.
pub fn of(event_id: &str, key: Key) -> Key {
    let (mut bytes, id) = (key.into_bytes(), crate::clean(event_id));
    for (byte, of_id) in bytes[..6].iter_mut().zip(id.bytes().skip(4).chain([0; 6])) {
        *byte = of_id;
    }
    Key::from_bytes(bytes)
}

/// A business key is shared by events with different IDs, so it is its own slot.
pub(crate) fn of_action(origin: &Origin) -> Key {
    if origin.has_business_key { *origin.key } else { of(&origin.event.id, *origin.key) }
}

/// What a key and its slot have in common.
pub(crate) fn end(key: Key) -> u128 {
    key.as_u128() << 48
}

/// Which of these slots are taken, and so which of their events the ledger has claimed.
pub async fn taken(tx: &mut Transaction, slots: &[Key]) -> Result<HashSet<Key>, Error> {
    let query = tx.query_scalar("select slot from {schema}.keys where slot = any ($1)");
    Ok(query.bind(slots).fetch_all(&mut **tx).await?.into_iter().collect())
}
