use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Bytes,
    extract::DefaultBodyLimit,
    http::{HeaderMap, Method, Uri},
    response::IntoResponse,
};
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};

/// An HTTP server on loopback that stands in for a hosted API, and remembers what it was sent.
pub struct StandIn {
    pub url: String,
    pub port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
    _task: JoinSet<std::io::Result<()>>,
}

#[derive(Clone, Debug)]
pub struct Request {
    /// Counted from 1.
    pub number: usize,
    /// Such as `POST /emails?a=b`.
    pub line: String,
    pub body: String,
    headers: HeaderMap,
}

impl Request {
    /// Empty if it is missing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

impl StandIn {
    /// `answer` runs to its end even if the client has gone, as a real server's work would.
    pub async fn start<F>(answer: impl Fn(Request) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse + Send> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, requests) = (listener.local_addr().unwrap().port(), Arc::<Mutex<Vec<Request>>>::default());
        let seen = requests.clone();
        let receive = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            let request = {
                let mut seen = seen.lock().unwrap();
                let (number, body) = (seen.len() + 1, String::from_utf8_lossy(&body).into_owned());
                seen.push(Request { number, line: format!("{method} {uri}"), body, headers });
                seen[number - 1].clone()
            };
            tokio::spawn(answer(request)).await.unwrap().into_response()
        };
        let mut task = JoinSet::new();
        task.spawn(
            axum::serve(listener, Router::new().fallback(receive).layer(DefaultBodyLimit::disable())).into_future(),
        );
        Self { url: format!("http://127.0.0.1:{port}"), port, requests, _task: task }
    }

    /// One that answers 200 to everything.
    pub async fn accepting() -> Self {
        Self::start(async |_| "{}").await
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Waits for at least `count` requests, and gives all.
    pub async fn wait_for(&self, count: usize) -> Vec<Request> {
        crate::until(async || self.requests(), |requests| requests.len() >= count).await
    }

    /// The bodies that a receiver would act on if it honoured `Idempotency-Key`.
    pub fn deduplicated(&self) -> Vec<String> {
        let mut keys = std::collections::HashSet::new();
        let is_new = |request: &Request| {
            request.header("idempotency-key").is_empty() || keys.insert(request.header("idempotency-key").to_owned())
        };
        self.requests().into_iter().filter(is_new).map(|request| request.body).collect()
    }
}
