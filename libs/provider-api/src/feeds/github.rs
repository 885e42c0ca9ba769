use std::collections::HashSet;

use envelope::Envelope;
use json::Json;

use super::{Item, Page, Place, list, same_origin, time};
use crate::{Api, Failure};

/// The API gives a payload only without its signature, so GitHub is asked to deliver it again instead.
pub(super) async fn page(api: &Api, hook: &str, place: &Place<'_>) -> Result<Page, Failure> {
    let deliveries = format!("{}/deliveries", hook.trim_matches('/'));
    let first = api.address("", deliveries.split('/'))?;
    // A small page, as each of its entries may need a request of its own.
    let answer = api.send(api.get("", same_origin(&first, place.cursor.unwrap_or("?per_page=30"))?)?).await?;

    let (mut page, mut guids) = (Page { items: Vec::new(), next: answer.next_link() }, HashSet::new());
    for attempt in list(answer.json()?)? {
        let [id, guid, event] = attempt.pick(["id", "guid", "event"]).map(Json::as_id);
        let [delivered_at, is_redelivery, status] = attempt.pick(["delivered_at", "redelivery", "status_code"]);
        let (Some(id), Some(guid), Some(at)) = (id, guid, time(delivered_at)) else { continue };
        // What got its 200 on a second try and is still no event is in quarantine, and would be asked for forever.
        let is_settled = is_redelivery.as_bool() == Some(true) && status.as_i64() == Some(200);
        if at < place.since {
            page.next = None;
        } else if at <= place.until && guids.insert(guid.clone()) && !is_settled {
            let envelope = Envelope { event_id: guid, event_type: event.unwrap_or_default(), ..Envelope::default() };
            let redelivery = Some(api.address("", deliveries.split('/').chain([&*id, "attempts"]))?);
            page.items.push(Item { envelope, redelivery, state: None });
        }
    }
    Ok(page)
}
