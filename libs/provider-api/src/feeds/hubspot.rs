use envelope::{KeyBuilder, Reach};
use jiff::{SignedDuration, Timestamp};
use json::Json;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::{Page, Place, list, time};
use crate::{Api, Failure};

/// One page is one file of the journal.
pub(super) async fn page(api: &Api, client_id: &str, place: &Place<'_>) -> Result<Page, Failure> {
    let token = token(api, client_id).await?;
    let entry = async |step: &[&str]| {
        let url = api.address("", ["webhooks-journal", "journal", "2026-03"].iter().chain(step).copied())?;
        api.send(api.client.get(url).bearer_auth(&token)).await
    };
    let entry = match place.cursor {
        Some(offset) => match entry(&["offset", offset, "next"]).await {
            // The offset has left the journal.
            Err(Failure { status: Some(StatusCode::NOT_FOUND), .. }) => entry(&["earliest"]).await,
            entry => entry,
        },
        None => entry(&["earliest"]).await,
    };
    let entry = entry.inspect_err(|_| *api.token.lock().unwrap() = None)?;
    if entry.body.is_empty() {
        return Ok(Page { items: Vec::new(), next: None });
    }
    let [Some(url), Some(offset)] = entry.json()?.pick(["url", "currentOffset"]).map(Json::as_id) else {
        return Err("the journal's entry has no URL or offset".into());
    };
    // The file's URL is signed, and on another host, so it gets no token.
    let file = api.send(api.client.get(url)).await?;
    let mut items = Vec::new();
    for event in list(file.json()?.get("journalEvents"))? {
        if time(event.get("occurredAt")).is_none_or(|at| (place.since..=place.until).contains(&at)) {
            for pushed in as_pushed(event) {
                items.push(api.item(pushed.to_string(), &[], "", Reach::Keyed)?);
            }
        }
    }
    Ok(Page { items, next: Some(offset) })
}

/// The events that a webhook would have brought for this one, so that the same rules serve both.
fn as_pushed(event: Json) -> Vec<Value> {
    let entry: Value = serde_json::from_str(event.raw()).unwrap_or_default();
    let object = match entry["objectTypeId"].as_str() {
        Some("0-1") => "contact",
        Some("0-2") => "company",
        Some("0-3") => "deal",
        Some("0-5") => "ticket",
        _ => "object",
    };
    let pushed = |change: &str| {
        json!({
            "eventId": KeyBuilder::new("journal").part(entry.to_string()).finish(),
            "subscriptionType": format!("{object}.{change}"),
            "portalId": entry["portalId"],
            "objectId": entry["objectId"],
            "objectTypeId": entry["objectTypeId"],
            "occurredAt": time(event.get("occurredAt")).map(Timestamp::as_millisecond),
        })
    };
    let whole = match entry["action"].as_str().unwrap_or("change") {
        "UPDATE" => None,
        "CREATE" => Some(pushed("creation")),
        "DELETE" => Some(pushed("deletion")),
        other => Some(pushed(&other.to_lowercase())),
    };
    let property = |(name, value): (&String, &Value)| {
        let mut event = pushed("propertyChange");
        (event["propertyName"], event["propertyValue"]) = (json!(name), value.clone());
        event
    };
    whole.into_iter().chain(entry["propertyChanges"].as_object().into_iter().flatten().map(property)).collect()
}

async fn token(api: &Api, client_id: &str) -> Result<String, Failure> {
    let now = Timestamp::now();
    if let Some((token, _)) = api.token.lock().unwrap().clone().filter(|(_, until)| now < *until) {
        return Ok(token);
    }
    let form = [
        ("grant_type", "client_credentials"),
        ("client_id", client_id),
        ("client_secret", api.key("")?),
        ("scope", "developer.webhooks_journal.read"),
    ];
    let answer = api.send(api.client.post(api.address("", ["oauth", "v1", "token"])?).form(&form)).await?;
    let [token, lifetime] = answer.json()?.pick(["access_token", "expires_in"]);
    let token = token.as_id().ok_or("HubSpot gave no token")?;
    let lifetime = SignedDuration::from_secs(lifetime.as_i64().unwrap_or_default().clamp(0, 86_400) / 2);
    *api.token.lock().unwrap() = Some((token.clone(), now + lifetime));
    Ok(token)
}
