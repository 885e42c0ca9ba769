use envelope::Reach;
use jiff::Timestamp;
use json::Json;
use serde_json::json;

use super::{Item, Page, Place, list, time};
use crate::{Api, Failure};

pub(super) async fn page(api: &Api, place: &Place<'_>) -> Result<Page, Failure> {
    let (collection, filter) = match place.objects {
        Some(_) => ("subscriptions", json!({ "status": "all" })),
        None => ("events", json!({ "created[gte]": place.since.as_second(), "created[lte]": place.until.as_second() })),
    };
    let request = api.get(place.lane, api.address("", ["v1", collection])?)?.query(&filter);
    let asked_at = Timestamp::now();
    let answer = api.send(request.query(&[("limit", Some("100")), ("starting_after", place.cursor)])).await?;

    let [data, has_more] = answer.json()?.pick(["data", "has_more"]);
    let data = list(data)?;
    let item = |element: &Json| match place.objects {
        Some(fetch) => subscription(api, *element, place.lane, fetch, asked_at),
        None => api.item(element.raw().to_owned(), &[], place.lane, Reach::All),
    };
    let next = data.last().filter(|_| has_more.as_bool() == Some(true)).and_then(|last| last.get("id").as_id());
    Ok(Page { items: data.iter().map(item).collect::<Result<_, _>>()?, next })
}

fn subscription(api: &Api, object: Json, account: &str, fetch: &str, asked_at: Timestamp) -> Result<Item, Failure> {
    let [id, status, livemode, items] = object.pick(["id", "status", "livemode", "items"]);
    let (id, second) =
        (json!(format!("{}@{fetch}", id.as_id().ok_or("a subscription has no ID")?)), asked_at.as_second());
    let (livemode, raw) = (json!(livemode.as_bool()), object.raw());
    let body = format!(
        r#"{{"id":{id},"object":"event","type":"customer.subscription.updated","created":{second},"livemode":{livemode},"data":{{"object":{raw}}}}}"#
    );
    let mut item = api.item(body, &[], account, Reach::State)?;
    // Events have whole seconds. This is after every one that the answer must reflect, and before any that it may not.
    item.envelope.object_version = Some(second * 1_000_000_000 - 1);

    let items = list(items.get("data")).unwrap_or_default();
    let prices = Vec::from_iter(items.iter().filter_map(|item| item.get("price").get("id").as_id()));
    let period_end = items.iter().chain([&object]).filter_map(|place| time(place.get("current_period_end"))).max();
    Ok(Item { state: Some(json!({ "status": status.as_id(), "prices": prices, "period_end": period_end })), ..item })
}
