use effect::{Action, Event, PlanError, json::Json};

use crate::{
    BuiltIn,
    grant::{Change, Grant, Link, Metadata, missing, time},
};

pub(crate) const RULES: [BuiltIn; 3] = [
    (
        "subscription",
        // Not the `pending_update_*` and `trial_will_end` notices: they change no state of their own.
        &[
            "customer.subscription.created",
            "customer.subscription.updated",
            "customer.subscription.paused",
            "customer.subscription.resumed",
            "customer.subscription.deleted",
        ],
        subscription,
    ),
    ("purchase", &["checkout.session.completed", "checkout.session.async_payment_succeeded"], checkout),
    ("refund", &["charge.refunded", "charge.dispute.closed"], refund),
];

fn object<'a>(event: &Event<'a>) -> Json<'a> {
    event.body.get("data").get("object")
}

/// Stripe gives a related object as its ID, or whole.
fn reference(value: Json) -> Option<String> {
    value.as_id().or_else(|| value.get("id").as_id())
}

fn subscription(event: &Event, names: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let [id, customer, status, items, metadata] = object(event).pick(["id", "customer", "status", "items", "metadata"]);
    let status = status.as_id().ok_or_else(|| missing("body.data.object.status"))?;
    let mut grant = Grant::new(event, id.as_id().ok_or_else(|| missing("body.data.object.id"))?, &status);
    grant.customer = Some(reference(customer).ok_or_else(|| missing("body.data.object.customer"))?);
    grant.subject = names.subject(metadata);

    // Older API versions have the period and a `plan` at the top; newer ones have the period and a `price` in each item.
    let mut places = vec![object(event)];
    items.get("data").for_each_element(|item| places.push(item));
    for place in places {
        let [start, end, prices @ ..] = place.pick(["current_period_start", "current_period_end", "price", "plan"]);
        (grant.period_start, grant.period_end) = (grant.period_start.max(time(start)), grant.period_end.max(time(end)));
        grant
            .items
            .extend(prices.into_iter().flat_map(|price| [reference(price), reference(price.get("product"))]).flatten());
    }
    let terminal =
        matches!(status.as_str(), "canceled" | "incomplete_expired") || event.event_type.ends_with(".deleted");
    grant.subscription(
        terminal,
        ("body.data.object.items.data[].price", "body.data.object.items.data[].current_period_end"),
    )
}

fn checkout(event: &Event, names: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let [id, mode, paid, customer, subscription, intent, link, own_id, metadata] = object(event).pick([
        "id",
        "mode",
        "payment_status",
        "customer",
        "subscription",
        "payment_intent",
        "payment_link",
        "client_reference_id",
        "metadata",
    ]);
    let (subject, customer) = (names.subject(metadata).or_else(|| own_id.as_id()), reference(customer));
    if mode.as_id().as_deref() != Some("payment") {
        let link = |target: String| {
            let link = Link { tenant: event.tenant.to_owned(), target: target.clone(), subject: subject.clone()? };
            Some(Action::new(Change::Link(link)).resource(format!("link {target}")).item(target))
        };
        return Ok([reference(subscription), customer].into_iter().flatten().filter_map(link).collect());
    }

    // The event does not say what was bought, so the user has to. A connected account writes its own metadata, and
    // could name the platform's prices there.
    let mut items = if event.account.is_none() { names.items(metadata) } else { Vec::new() };
    items.extend(reference(link));
    // A bank payment completes its checkout unpaid, and has another event when it succeeds.
    if items.is_empty() || paid.as_id().as_deref() == Some("unpaid") {
        return Ok(Vec::new());
    }
    if customer.is_none() && subject.is_none() {
        return Err(missing("body.data.object.customer, and client_reference_id too,"));
    }
    // A refund names the payment, not the checkout. A free checkout has no payment.
    let id = reference(intent).or_else(|| id.as_id()).ok_or_else(|| missing("body.data.object.payment_intent"))?;
    Ok(vec![Grant { customer, subject, items, active: true, ..Grant::new(event, id, "paid") }.into_action(false)])
}

fn refund(event: &Event, _: &Metadata) -> Result<Vec<Action<Change>>, PlanError> {
    let [intent, refunded, status] = object(event).pick(["payment_intent", "refunded", "status"]);
    Ok(match event.event_type {
        // `refunded` is false after a partial refund.
        "charge.refunded" if refunded.as_bool() == Some(true) => Grant::revoked(event, reference(intent), "refunded"),
        "charge.dispute.closed" if status.as_id().as_deref() == Some("lost") => {
            Grant::revoked(event, reference(intent), "charged_back")
        }
        _ => Vec::new(),
    })
}
