use effect::{Action, Event, PlanError, json::Json, rules::Error};

use crate::Grant;

/// Not the `pending_update_*` and `trial_will_end` notices: they change no state of their own.
pub(crate) const TYPES: [&str; 5] = [
    "customer.subscription.created",
    "customer.subscription.updated",
    "customer.subscription.paused",
    "customer.subscription.resumed",
    "customer.subscription.deleted",
];

pub(crate) fn subscription(event: &Event) -> Result<Action<Grant>, PlanError> {
    let missing = |field| Error(format!("body.data.object.{field} is missing"));
    let [id, customer, status, items, plan] =
        event.body.get("data").get("object").pick(["id", "customer", "status", "items", "plan"]);
    let id = id.as_id().ok_or_else(|| missing("id"))?;
    let status = status.as_id().ok_or_else(|| missing("status"))?;
    let terminal =
        matches!(status.as_str(), "canceled" | "incomplete_expired") || event.event_type.ends_with(".deleted");
    // While a subscription is past due, Stripe is still trying to collect.
    let active = !terminal && matches!(status.as_str(), "active" | "trialing" | "past_due");

    // Older API versions have `plan` where newer ones have `price`, and the oldest have it at the top.
    let mut prices = vec![plan];
    items.get("data").for_each_element(|item| prices.extend(item.pick(["price", "plan"])));
    let mut items: Vec<_> =
        prices.into_iter().flat_map(|price| [reference(price), reference(price.get("product"))]).flatten().collect();
    items.sort();
    items.dedup();
    if active && items.is_empty() {
        return Err(missing("items.data[].price"));
    }

    let subject = reference(customer).ok_or_else(|| missing("customer"))?;
    let grant = Grant { tenant: event.tenant.to_owned(), subject, id: id.clone(), status, active, items };
    Ok(Action::new(grant).resource(id).terminal(terminal))
}

/// Stripe gives a related object as its ID, or whole.
fn reference(value: Json) -> Option<String> {
    value.as_id().or_else(|| value.get("id").as_id())
}
