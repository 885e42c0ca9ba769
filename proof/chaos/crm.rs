//! Stand-ins for the upserts of HubSpot and Salesforce. Now and then they refuse a record, or write a batch and fail.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::{patch, post},
};
use hooklatch_proof::Arrival;
use serde_json::{Value, json};

#[derive(Default)]
struct Records {
    calls: u64,
    writes: u64,
    /// By CRM and ID.
    names: HashMap<(&'static str, String), String>,
}

#[derive(Clone, Default)]
pub struct Crm(Arc<Mutex<Records>>);

impl Crm {
    pub fn router(&self) -> Router {
        Router::new()
            .route("/crm/v3/objects/contacts/batch/upsert", post(hubspot))
            .route("/services/oauth2/token", post(sign_in))
            .route("/services/data/v62.0/composite/sobjects/Contact/stripe_id", patch(salesforce))
            .with_state(self.clone())
    }

    pub fn records(&self, crm: &str) -> Vec<Arrival> {
        let records = self.0.lock().unwrap();
        records
            .names
            .iter()
            .filter(|((of, _), _)| *of == crm)
            .map(|((_, id), name)| (id.clone(), name.clone()))
            .collect()
    }
}

impl Records {
    /// Gives false for a record that is locked.
    fn upsert(&mut self, crm: &'static str, id: &Value, name: &Value) -> bool {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        self.writes += 1;
        let is_locked = self.writes.is_multiple_of(100);
        self.names.extend((!is_locked).then(|| ((crm, text(id)), text(name))));
        !is_locked
    }

    fn answer(&mut self, status: StatusCode, body: Value) -> (StatusCode, Json<Value>) {
        self.calls += 1;
        if self.calls.is_multiple_of(200) { (StatusCode::BAD_GATEWAY, Json(Value::Null)) } else { (status, Json(body)) }
    }
}

async fn hubspot(State(Crm(records)): State<Crm>, Json(body): Json<Value>) -> (StatusCode, Json<Value>) {
    let (mut records, mut results, mut errors) = (records.lock().unwrap(), Vec::new(), Vec::new());
    for input in body["inputs"].as_array().into_iter().flatten() {
        let trace = &input["objectWriteTraceId"];
        match records.upsert("hubspot", &input["id"], &input["properties"]["name"]) {
            true => results.push(json!({ "id": input["id"], "objectWriteTraceId": trace })),
            false => errors.push(json!({ "category": "LOCKED", "context": { "objectWriteTraceId": [trace] } })),
        }
    }
    let status = if errors.is_empty() { StatusCode::OK } else { StatusCode::MULTI_STATUS };
    records.answer(status, json!({ "results": results, "errors": errors }))
}

async fn sign_in(headers: HeaderMap) -> Json<Value> {
    let host = headers.get("host").and_then(|host| host.to_str().ok()).unwrap_or_default();
    Json(json!({ "access_token": "token", "instance_url": format!("http://{host}") }))
}

async fn salesforce(State(Crm(records)): State<Crm>, Json(body): Json<Value>) -> (StatusCode, Json<Value>) {
    let mut records = records.lock().unwrap();
    let row = |record: &Value| match records.upsert("salesforce", &record["stripe_id"], &record["name"]) {
        true => json!({ "id": record["stripe_id"], "success": true, "errors": [] }),
        false => json!({ "success": false, "errors": [{ "statusCode": "UNABLE_TO_LOCK_ROW" }] }),
    };
    let rows = body["records"].as_array().into_iter().flatten().map(row).collect();
    records.answer(StatusCode::OK, rows)
}
