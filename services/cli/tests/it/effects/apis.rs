//! Stand-ins for HubSpot, Salesforce and Resend.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::{Arc, Mutex},
};

use axum::{Json, http::StatusCode, response::AppendHeaders};
use serde_json::{Map, Value, json};
use testkit::{Request, StandIn};

use crate::rig::Gate;

/// What goes wrong with one call.
pub enum Fault {
    Answer(u16, Value),
    /// The call is handled, but not answered.
    LoseReply,
    /// The call is handled only once the gate opens.
    Delay(Gate),
}

#[derive(Default)]
pub struct State {
    pub faults: VecDeque<Fault>,
    /// By the value that identifies each.
    pub records: BTreeMap<String, Map<String, Value>>,
    /// Salesforce takes only the token with this number.
    pub token: usize,
}

pub struct Api {
    pub server: StandIn,
    pub state: Arc<Mutex<State>>,
}

type Handle = fn(&mut State, &Request) -> (u16, Value);

impl Api {
    pub async fn start(handle: Handle) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let answer = move |request: Request| {
            let state = shared.clone();
            async move {
                let fault = state.lock().unwrap().faults.pop_front_if(|_| !request.line.contains("oauth2"));
                if let Some(Fault::Delay(gate)) = &fault {
                    gate.pass().await;
                }
                let (status, body) = match &fault {
                    Some(Fault::Answer(status, body)) => (*status, body.clone()),
                    _ => handle(&mut state.lock().unwrap(), &request),
                };
                if matches!(fault, Some(Fault::LoseReply)) {
                    std::future::pending::<()>().await;
                }
                (StatusCode::from_u16(status).unwrap(), AppendHeaders(fault.map(|_| ("retry-after", "1"))), Json(body))
            }
        };
        Self { server: StandIn::start(answer).await, state }
    }

    pub fn fail(&self, fault: Fault) {
        self.state.lock().unwrap().faults.push_back(fault);
    }

    /// Each record as `ID {fields}`.
    pub fn records(&self) -> Vec<String> {
        self.state.lock().unwrap().records.iter().map(|(id, fields)| format!("{id} {}", json!(fields))).collect()
    }
}

fn upsert(state: &mut State, id: &str, fields: &Map<String, Value>) -> String {
    state.records.entry(id.to_owned()).or_default().extend(fields.clone());
    format!("record-{id}")
}

/// An email of `invalid` fails its row, and one of `poison` the whole call.
pub fn hubspot(state: &mut State, request: &Request) -> (u16, Value) {
    let refuse = |status, category, message| {
        (status, json!({ "category": category, "message": message, "correlationId": "c-1" }))
    };
    if (request.line.as_str(), request.header("authorization"))
        != ("POST /crm/v3/objects/contacts/batch/upsert", "Bearer hub-token")
    {
        return refuse(401, "INVALID_AUTHENTICATION", "no");
    }
    let body = request.json();
    let inputs = body["inputs"].as_array().unwrap();
    if inputs.len() > 100
        || HashSet::<_>::from_iter(inputs.iter().map(|input| input["id"].as_str().unwrap().to_lowercase())).len()
            < inputs.len()
    {
        return refuse(400, "VALIDATION_ERROR", "Duplicate IDs found in batch input");
    }
    if inputs.iter().any(|input| input["properties"]["email"] == "poison") {
        return refuse(400, "VALIDATION_ERROR", "Property values were not valid");
    }
    let (mut results, mut errors) = (Vec::new(), Vec::new());
    for input in inputs.iter().rev() {
        let (id, trace, properties) =
            (input["id"].as_str().unwrap(), &input["objectWriteTraceId"], input["properties"].as_object().unwrap());
        assert!(properties.values().all(Value::is_string));
        let category = match input["properties"]["email"].as_str() {
            Some("invalid") => "VALIDATION_ERROR",
            Some("taken") => "CONFLICT",
            _ => {
                // The worst that "partial upserts are not supported" could mean.
                if input["idProperty"] == "email" {
                    state.records.remove(id);
                }
                results.push(json!({ "id": upsert(state, id, properties), "objectWriteTraceId": trace }));
                continue;
            }
        };
        errors.push(
            json!({ "category": category, "message": "Existing ID: 7", "context": { "objectWriteTraceId": [trace] } }),
        );
    }
    (if errors.is_empty() { 200 } else { 207 }, json!({ "results": results, "errors": errors }))
}

/// An email of `invalid` fails its row, and one of `locked` does so once.
pub fn salesforce(state: &mut State, request: &Request) -> (u16, Value) {
    if request.line == "POST /services/oauth2/token" {
        assert_eq!(request.body, "grant_type=client_credentials&client_id=app&client_secret=a%26b");
        return (
            200,
            json!({ "access_token": format!("token-{}", state.token), "instance_url": format!("http://{}", request.header("host")) }),
        );
    }
    if request.header("authorization") != format!("Bearer token-{}", state.token) {
        return (401, json!([{ "errorCode": "INVALID_SESSION_ID", "message": "Session expired or invalid" }]));
    }
    let mut body = request.json();
    assert_eq!(
        (request.line.as_str(), &body["allOrNone"]),
        ("PATCH /services/data/v62.0/composite/sobjects/Contact/stripe_id", &json!(false))
    );
    let row = |record: &mut Value| {
        let record = record.as_object_mut().unwrap();
        assert_eq!(record.remove("attributes").unwrap()["type"], "Contact");
        let (id, failure) = (
            record.remove("stripe_id").unwrap(),
            |code| json!({ "success": false, "errors": [{ "statusCode": code, "message": "no" }] }),
        );
        match record.get("email").and_then(Value::as_str) {
            Some("invalid") => failure("INVALID_EMAIL_ADDRESS"),
            Some("locked") if state.records.insert(id.as_str().unwrap().into(), Map::new()).is_none() => {
                failure("UNABLE_TO_LOCK_ROW")
            }
            _ => json!({ "id": upsert(state, id.as_str().unwrap(), record), "success": true, "errors": [] }),
        }
    };
    (200, body["records"].as_array_mut().unwrap().iter_mut().map(row).collect())
}

/// Its records are the mails, by idempotency key.
pub fn resend(state: &mut State, request: &Request) -> (u16, Value) {
    assert_eq!((request.line.as_str(), request.header("authorization")), ("POST /emails", "Bearer re_key"));
    let key = Some(request.header("idempotency-key").to_owned())
        .filter(|key| !key.is_empty())
        .unwrap_or_else(|| request.number.to_string());
    let email = request.json().as_object().unwrap().clone();
    match *state.records.entry(key).or_insert_with(|| email.clone()) == email {
        true => (200, json!({ "id": "email-1" })),
        false => (409, json!({ "name": "invalid_idempotent_request" })),
    }
}

/// The `contacts` effect of the rig, with another destination.
pub fn contacts(destination: &str, api: &Api, settings: &str) -> String {
    let credentials =
        if destination == "hubspot" { "token = 'hub-token'" } else { "client_id = 'app'\nclient_secret = 'a&b'" };
    crate::rig::CONTACTS.replace(
        "\"postgres\"",
        &format!("'{destination}'\nbase_url = '{}'\n{credentials}\n{settings}", api.server.url),
    )
}

/// The `mail` effect of the rig, through Resend.
pub fn mail(api: &Api, settings: &str) -> String {
    let resend = format!("resend = {{ api_key = 're_key', base_url = '{}' }}\n{settings}", api.server.url);
    crate::rig::MAIL.replace("smtp.url = { env = \"SMTP_URL\" }", &resend)
}
