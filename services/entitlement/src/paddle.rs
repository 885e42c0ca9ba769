use std::collections::{BTreeMap, BTreeSet};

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
    let mut lines = BTreeMap::new();
    event.body.get("data").get("details").get("line_items").for_each_element(|line| {
        let [id, price, product] = line.pick(["id", "price_id", "product"]);
        let items = Vec::from_iter([price, product.get("id")].into_iter().filter_map(Json::as_id));
        lines.extend(id.as_id().map(|id| (id, items)));
    });
    let grant = Grant { active: true, lines: Some(lines), ..grant };
    Ok(Vec::from_iter((!grant.items.is_empty()).then(|| grant.into_action(false))))
}

/// A line's refund and a chargeback are grants of their own, with no holder, since either can come before the purchase.
/// The view `holdings` applies them to it.
fn refund(event: &Event, _: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let [action, status, extent, transaction] =
        event.body.get("data").pick(["action", "status", "type", "transaction_id"]).map(Json::as_id);
    let mut lines = Vec::new();
    event
        .body
        .get("data")
        .get("items")
        .for_each_element(|item| lines.push(item.pick(["item_id", "type"]).map(Json::as_id)));
    let is_full = |extent: &Option<String>| extent.as_deref() == Some("full");
    let chargeback = |status, active| {
        let grant = |id| Grant { active, ..Grant::new(event, format!("{id} chargeback"), status) };
        Vec::from_iter(transaction.as_ref().map(|id| grant(id).into_action(false)))
    };
    Ok(match (action.as_deref().unwrap_or_default(), status.as_deref().unwrap_or_default()) {
        ("refund", "approved") if is_full(&extent) => Grant::revoked(event, transaction, "refunded"),
        // A refund by items is "partial", even if it is of all of them.
        ("refund", "approved") => {
            let ids =
                BTreeSet::from_iter(lines.into_iter().filter(|[_, extent]| is_full(extent)).filter_map(|[id, _]| id));
            ids.into_iter().map(|id| Grant::new(event, id.clone(), "refunded").into_action(true).item(id)).collect()
        }
        ("chargeback", "approved") if is_full(&extent) || lines.iter().all(|[_, extent]| is_full(extent)) => {
            chargeback("charged_back", false)
        }
        ("chargeback", "reversed") | ("chargeback_reverse", "approved") => chargeback("reversed", true),
        _ => Vec::new(),
    })
}
