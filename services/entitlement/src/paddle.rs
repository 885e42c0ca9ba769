use effect::{Action, Event, PlanError, json::Json};

use crate::{
    BuiltIn,
    grant::{Change, Grant, Metadata, missing, time},
};

pub(crate) const RULES: [BuiltIn; 3] = [
    ("subscription", &["subscription.*"], subscription),
    ("purchase", &["transaction.completed"], purchase),
    ("refund", &["adjustment.created", "adjustment.updated"], refund),
];

/// The grant that a subscription or transaction makes, with the prices that `counts` accepts.
fn grant(event: &Event, names: &Metadata, counts: fn(Json) -> bool) -> Result<Grant, PlanError> {
    let [id, status, customer, custom_data, items] =
        event.body.get("data").pick(["id", "status", "customer_id", "custom_data", "items"]);
    let status = status.as_id().ok_or_else(|| missing("body.data.status"))?;
    let mut grant = Grant::new(event, id.as_id().ok_or_else(|| missing("body.data.id"))?, &status);
    grant.customer = Some(customer.as_id().ok_or_else(|| missing("body.data.customer_id"))?);
    grant.subject = names.subject(custom_data);
    items.for_each_element(|item| {
        if counts(item.get("price")) {
            grant.items.extend(item.get("price").pick(["id", "product_id"]).into_iter().filter_map(Json::as_id));
        }
    });
    Ok(grant)
}

fn subscription(event: &Event, names: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let [period_start, period_end] =
        event.body.get("data").get("current_billing_period").pick(["starts_at", "ends_at"]).map(time);
    let grant = Grant { period_start, period_end, ..grant(event, names, |_| true)? };
    let terminal = grant.status == "canceled";
    grant.subscription(terminal, ("body.data.items[].price", "body.data.current_billing_period.ends_at"))
}

/// A subscription's payments are transactions too, but what recurs must end with its subscription.
fn purchase(event: &Event, names: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let grant = grant(event, names, |price| price.get("billing_cycle").get("interval").as_id().is_none())?;
    Ok(Vec::from_iter((!grant.items.is_empty()).then(|| Grant { active: true, ..grant }.into_action(false))))
}

fn refund(event: &Event, _: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let [action, status, extent, transaction, items] =
        event.body.get("data").pick(["action", "status", "type", "transaction_id", "items"]);
    let is = |value: Json, text| value.as_id().as_deref() == Some(text);
    // Older payloads say "full" only of each item.
    let mut is_full = !is(extent, "partial");
    items.for_each_element(|item| is_full &= is(extent, "full") || is(item.get("type"), "full"));
    Ok(match is_full && is(status, "approved") {
        true if is(action, "refund") => Grant::revoked(event, transaction.as_id(), "refunded"),
        true if is(action, "chargeback") => Grant::revoked(event, transaction.as_id(), "charged_back"),
        _ => Vec::new(),
    })
}
