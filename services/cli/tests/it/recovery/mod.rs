//! Backfill, reconciliation, import, erasure and sending.

mod backfill;
pub mod erasure;
mod feeds;
mod moving_in;
mod reconcile;
mod sending;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{http::StatusCode, response::IntoResponse};
use serde_json::{Value, json};
use testkit::{Request, StandIn};

use crate::rig::*;

fn query(request: &Request) -> HashMap<String, String> {
    url::form_urlencoded::parse(request.line.split_once('?').unwrap_or_default().1.as_bytes()).into_owned().collect()
}

/// Stripe's list API. Its first answer is a 429 and its third a 500.
struct Stripe {
    server: StandIn,
    /// By account and collection, such as `acct_1/events`, newest first.
    lists: Arc<Mutex<HashMap<String, Vec<Value>>>>,
}

impl Stripe {
    /// Pages after the first wait at the gate.
    async fn start(gate: Option<Gate>) -> Self {
        let lists = Arc::<Mutex<HashMap<String, Vec<Value>>>>::default();
        let shared = lists.clone();
        let answer = move |request: Request| {
            let (lists, gate) = (shared.clone(), gate.clone());
            async move {
                let (query, account) = (query(&request), request.header("stripe-account"));
                let key = if account == "acct_own" { "Bearer sk_own" } else { "Bearer sk" };
                match request.number {
                    _ if request.header("authorization") != key => return StatusCode::UNAUTHORIZED.into_response(),
                    1 => return StatusCode::TOO_MANY_REQUESTS.into_response(),
                    3 => return StatusCode::INTERNAL_SERVER_ERROR.into_response(),
                    _ => {}
                }
                if let Some(gate) = gate.filter(|_| query.contains_key("starting_after")) {
                    gate.pass().await;
                }
                let collection = request.line.split(['/', '?']).nth(2).unwrap();
                let mut lists = lists.lock().unwrap();
                let all = lists.entry(format!("{account}/{collection}")).or_default();
                let start = query
                    .get("starting_after")
                    .map_or(0, |after| all.iter().position(|item| item["id"] == **after).unwrap() + 1);
                let bound = |name, default| query.get(name).map_or(default, |time: &String| time.parse().unwrap());
                let window = bound("created[gte]", 0)..=bound("created[lte]", i64::MAX);
                let mut rest =
                    all[start..].iter().filter(|item| window.contains(&item["created"].as_i64().unwrap_or(0)));
                let data = Vec::from_iter(rest.by_ref().take(bound("limit", 10).min(100) as usize));
                axum::Json(json!({ "object": "list", "data": data, "has_more": rest.next().is_some() })).into_response()
            }
        };
        Self { server: StandIn::start(answer).await, lists }
    }

    fn has(&self, list: &str, items: impl IntoIterator<Item = Value>) {
        self.lists.lock().unwrap().insert(list.to_owned(), items.into_iter().collect());
    }

    /// The source `billing`, with this as its API.
    fn source(&self, more: &str) -> String {
        format!("{BILLING}api.key = 'sk'\napi.url = '{}'\napi.rate = '1000/s'\n{more}\n", self.server.url)
    }
}

fn subscription_object(ids: &str, status: &str) -> Value {
    stripe::subscription("", "updated", 0, ids, status)["data"]["object"].take()
}

impl Rig {
    /// A command that exits 1 when it finds something, with what it printed as JSON.
    async fn report(&self, line: &str) -> (bool, Value) {
        let output = tokio::process::Command::from(self.command(&format!("{line} --json"))).output().await.unwrap();
        (output.status.success(), serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}")))
    }
}
