use std::time::Duration;

use envelope::Reach;
use json::Json;
use serde_json::json;

use super::{Page, Place, list};
use crate::{Api, Failure};

pub(super) async fn page(
    api: &Api,
    version: &str,
    objects: &[(String, String)],
    place: &Place<'_>,
) -> Result<Page, Failure> {
    let (shop, kind) = place.lane.split_once(' ').unwrap_or_default();
    let (_, fields) = objects.iter().find(|(name, _)| name == kind).ok_or("`api.objects` has changed")?;
    // The aliases give an object the ID and time under the names that a webhook has them.
    // An order's customer is its subject, without which an erasure would miss it.
    let customer = if kind == "orders" { "customer { id: legacyResourceId } " } else { "" };
    let query = format!(
        "query($filter: String, $after: String) {{ {kind}(first: 100, query: $filter, after: $after, sortKey: UPDATED_AT) \
         {{ nodes {{ {customer}id: legacyResourceId updated_at: updatedAt {fields} }} pageInfo {{ hasNextPage endCursor }} }} }}"
    );
    let filter = format!("updated_at:>='{:.0}' updated_at:<='{:.0}'", place.since, place.until);
    let request = api.client.post(api.address(shop, ["admin", "api", version, "graphql.json"])?);
    let body = json!({ "query": query, "variables": { "filter": filter, "after": place.cursor } });
    let answer = api.send(request.header("x-shopify-access-token", api.key(shop)?).json(&body)).await?;

    // Errors come with a 200.
    let [data, errors] = answer.json()?.pick(["data", "errors"]);
    if let Some(error) = list(errors).unwrap_or_default().first() {
        return Err(match error.get("extensions").get("code").as_id().as_deref() {
            Some("THROTTLED") => Failure { wait: Some(Duration::from_secs(2)), .."the provider throttles".into() },
            _ => "Shopify refuses the query; check `api.objects`, `api.version` and the token's scopes".into(),
        });
    }
    let topic = if kind == "orders" { "orders/updated".to_owned() } else { format!("{kind}/update") };
    let item = |node: &Json| {
        let [Some(id), Some(updated_at)] = node.pick(["id", "updated_at"]).map(Json::as_id) else {
            return Err("an object has no ID or time".into());
        };
        let id = format!("{kind}/{id}@{updated_at}");
        let headers = [("x-shopify-webhook-id", &*id), ("x-shopify-topic", &topic), ("x-shopify-shop-domain", shop)];
        api.item(node.raw().to_owned(), &headers, shop, Reach::Keyed)
    };
    let [nodes, info] = data.get(kind).pick(["nodes", "pageInfo"]);
    let next = info.get("endCursor").as_id().filter(|_| info.get("hasNextPage").as_bool() == Some(true));
    Ok(Page { items: list(nodes)?.iter().map(item).collect::<Result<_, _>>()?, next })
}
