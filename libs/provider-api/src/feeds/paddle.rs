use envelope::Reach;
use jiff::Timestamp;
use json::Json;
use serde_json::json;

use super::{Item, Page, Place, list, time};
use crate::{Api, Failure};

/// Events cannot be asked for by time, so they are read newest first until one is too old.
pub(super) async fn page(api: &Api, place: &Place<'_>) -> Result<Page, Failure> {
    let (collection, id) = if place.objects.is_some() { ("subscriptions", "id") } else { ("events", "event_id") };
    let query = [("per_page", Some("200")), ("order_by", Some("id[DESC]")), ("after", place.cursor)];
    let asked_at = Timestamp::now();
    let answer = api.send(api.get("", api.address("", [collection])?)?.query(&query)).await?;

    let [data, meta] = answer.json()?.pick(["data", "meta"]);
    let (data, mut items) = (list(data)?, Vec::new());
    let mut has_more = meta.get("pagination").get("has_more").as_bool() == Some(true);
    for element in &data {
        match (place.objects, time(element.get("occurred_at"))) {
            (Some(fetch), _) => items.push(subscription(api, *element, fetch, asked_at)?),
            (_, Some(at)) if at < place.since => has_more = false,
            (_, Some(at)) if at > place.until => {}
            _ => items.push(api.item(element.raw().to_owned(), &[], "", Reach::All)?),
        }
    }
    Ok(Page { items, next: data.last().filter(|_| has_more).and_then(|last| last.get(id).as_id()) })
}

fn subscription(api: &Api, object: Json, fetch: &str, asked_at: Timestamp) -> Result<Item, Failure> {
    let [id, status, period, items] = object.pick(["id", "status", "current_billing_period", "items"]);
    let (id, raw) = (json!(format!("{}@{fetch}", id.as_id().ok_or("a subscription has no ID")?)), object.raw());
    let body = format!(
        r#"{{"event_id":{id},"event_type":"subscription.updated","occurred_at":"{asked_at:.6}","data":{raw}}}"#
    );
    let prices =
        Vec::from_iter(list(items).unwrap_or_default().iter().filter_map(|item| item.get("price").get("id").as_id()));
    let state = json!({ "status": status.as_id(), "prices": prices, "period_end": time(period.get("ends_at")) });
    Ok(Item { state: Some(state), ..api.item(body, &[], "", Reach::State)? })
}
