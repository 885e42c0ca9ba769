//! Reading what a rule's `fetch` names.

use std::sync::Arc;

use envelope::Envelope;
use providers::Feed;
use reqwest::{RequestBuilder, StatusCode, Url};

use crate::{Api, Failure};

const MAX_ANSWER: usize = 1 << 20;

impl Api {
    /// The JSON at `path`, read as the account of the event. Only a path and a query are set, and no redirect is followed, so
    /// nothing in an event can change the host.
    pub async fn fetch(&self, path: &str, event: &Envelope) -> Result<Arc<str>, Failure> {
        let for_good = |reason| Failure { status: Some(StatusCode::BAD_REQUEST), ..Failure::from(reason) };
        let answer = self.send_for(self.request(path, event).map_err(for_good)?, MAX_ANSWER).await?;
        Ok(answer.json()?.raw().into())
    }

    fn request(&self, path: &str, event: &Envelope) -> Result<RequestBuilder, String> {
        // Another provider's accounts and versions mean nothing here.
        let is_own = event.provider == self.source.scope.provider;
        let (account, version) = if is_own { (&*event.account, event.schema.split(' ').next()) } else { ("", None) };
        Ok(match &self.settings().feed {
            Feed::Stripe => {
                let request = self.get(account, at(self.address("", [])?, path))?;
                let version = version.filter(|version| version.starts_with(|first: char| first.is_ascii_digit()));
                version.into_iter().fold(request, |request, version| request.header("stripe-version", version))
            }
            Feed::Shopify { version, .. } => {
                // The key comes first, as only a shop that has one is a host that was configured.
                let shop =
                    self.keys.keys().next().filter(|_| !is_own && self.keys.len() == 1).map_or(account, |shop| shop);
                let key = self.key(shop)?;
                let url = at(self.address(shop, ["admin", "api", version])?, path);
                self.client.get(url).header("x-shopify-access-token", key)
            }
            Feed::Poll { .. } => {
                let mut origin = self.url.clone().ok_or("`api.url` is missing")?;
                origin.set_path("");
                let request = self.client.get(at(origin, path)).headers(self.headers.clone());
                self.key("").into_iter().fold(request, |request, key| request.bearer_auth(key))
            }
            Feed::Paddle | Feed::GitHub { .. } | Feed::HubSpot { .. } => {
                self.get("", at(self.address("", [])?, path))?
            }
        })
    }
}

fn at(mut url: Url, path: &str) -> Url {
    let (path, query) = path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)));
    url.set_path(&format!("{}/{}", url.path().trim_end_matches('/'), path.trim_start_matches('/')));
    url.set_query(query);
    url
}

impl Failure {
    /// Whether asking again could help. Wrong credentials count as passing, since mending them mends every fetch.
    pub fn may_pass(&self) -> bool {
        let is_about_request = |status: StatusCode| {
            status.is_redirection()
                || (status.is_client_error() && ![401, 403, 408, 409, 429].contains(&status.as_u16()))
        };
        !self.status.is_some_and(is_about_request)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_path_changes_the_host() {
        for path in
            ["//other.example/x", "/\\other.example", "@other.example/", "../../x?a=b#c", "https://other.example"]
        {
            let url = super::at("https://api.example/v1".parse().unwrap(), path);
            assert_eq!(url.origin().ascii_serialization(), "https://api.example", "{path}");
        }
    }
}
