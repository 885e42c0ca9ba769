//! `GET /v1/entitlements/{tenant}/{subject}`.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use effect::{Ledger, Process, anyhow, clean, config::Hidden, telemetry};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

struct Api {
    token: Hidden,
    tenants: BTreeMap<String, String>,
    ledger: Ledger,
}

pub(crate) fn start(
    address: SocketAddr,
    token: Hidden,
    tenants: BTreeMap<String, String>,
    ledger: Ledger,
    process: &mut Process,
) -> anyhow::Result<SocketAddr> {
    let listener = telemetry::listen("entitlement", address)?;
    let address = listener.local_addr()?;
    let routes = Router::new().route("/v1/entitlements/{tenant}/{subject}", get(read));
    let server = axum::serve(listener, routes.with_state(Arc::new(Api { token, tenants, ledger })));
    let server = server.with_graceful_shutdown(process.shutdown.clone().cancelled_owned());
    process.spawn(async { drop(server.await) });
    Ok(address)
}

async fn read(
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    Path((tenant, subject)): Path<(String, String)>,
) -> Response {
    let refuse = |status: StatusCode, error| (status, Json(json!({ "error": error })));
    if !api.admits(&headers) {
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refuse(StatusCode::UNAUTHORIZED, "a bearer token is needed"))
            .into_response();
    }
    // A former name still works, so that a rename and the application's change need not go out together.
    let Some(stored) = api.tenants.get(&tenant).or_else(|| api.tenants.values().find(|stored| **stored == tenant))
    else {
        return refuse(StatusCode::NOT_FOUND, "no source has this tenant").into_response();
    };
    match api.access(stored, &subject).await {
        Ok(mut body) => {
            (body["tenant"], body["subject"]) = (tenant.into(), subject.into());
            ([(header::CACHE_CONTROL, "no-store")], Json(body)).into_response()
        }
        // Never an empty list: the application would lock a paying customer out.
        Err(_) => refuse(StatusCode::SERVICE_UNAVAILABLE, "the database cannot be read").into_response(),
    }
}

impl Api {
    fn admits(&self, headers: &HeaderMap) -> bool {
        let offered = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        offered.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer")
                && token.trim().as_bytes().ct_eq(self.token.expose().as_bytes()).into()
        })
    }

    async fn access(&self, tenant: &str, subject: &str) -> anyhow::Result<Value> {
        let mut tx = self.ledger.begin().await?;
        Ok(tx
            .query_scalar(include_str!("access_read.sql"))
            .bind(tenant)
            .bind(clean(subject))
            .fetch_one(&mut *tx)
            .await?)
    }
}
