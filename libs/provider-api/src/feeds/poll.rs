use envelope::Origin;
use providers::Request;
use rules::{Context, Expression};

use super::{Item, Page, Place, same_origin};
use crate::{Api, Failure};

/// A page can be empty and not the last, but some APIs go on giving new cursors for ever.
const MAX_EMPTY_PAGES: u32 = 10;

/// The next page is where `next` says, or else the `Link` header. That is a URL, or the value of `parameter`.
pub(super) async fn page(
    api: &Api,
    next: Option<&Expression>,
    parameter: Option<&str>,
    place: &Place<'_>,
) -> Result<Page, Failure> {
    let first = api.url.clone().ok_or("`api.url` is missing")?;
    let (empty_pages, cursor) = place.cursor.and_then(|cursor| cursor.split_once(' ')).unzip();
    let request = match (cursor, parameter) {
        (Some(cursor), Some(parameter)) => api.client.get(first).query(&[(parameter, cursor)]),
        (Some(url), None) => api.client.get(same_origin(&first, url)?),
        (None, _) => api.client.get(first),
    };
    let request = api.key("").into_iter().fold(request, |request, key| request.bearer_auth(key));
    let answer = api.send(request.headers(api.headers.clone())).await?;

    let next = match next {
        Some(next) => next.identifier(&Context::of_request(answer.json()?, [].into_iter())).ok(),
        None => answer.next_link(),
    };
    let envelopes = api.source.adopt(&Request { body: answer.body, ..Request::default() }, "", Origin::Fetched);
    let envelopes =
        envelopes.map_err(|_| "the answer is not a JSON list of up to 10,000 items; see `identity.batch`")?;
    let empty_pages =
        if envelopes.is_empty() { empty_pages.and_then(|count| count.parse().ok()).unwrap_or(0) + 1 } else { 0 };
    let next = next.filter(|next| empty_pages < MAX_EMPTY_PAGES && Some(next.as_str()) != cursor);
    let next = next.map(|next| format!("{empty_pages} {next}"));
    Ok(Page { items: envelopes.into_iter().map(|envelope| Item { envelope, ..Item::default() }).collect(), next })
}
