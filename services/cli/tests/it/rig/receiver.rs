//! A destination for the courier effect.

use std::sync::Arc;

use axum::{Router, http::HeaderMap, routing::post};
use tokio::{net::TcpListener, sync::watch};

pub struct Receiver {
    port: u16,
    keys: Arc<watch::Sender<Vec<String>>>,
    release: watch::Sender<bool>,
}

impl Receiver {
    /// It answers `result N` to its Nth request, and holds its answer to the first until it is released.
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (release, released)) = (listener.local_addr().unwrap().port(), watch::channel(false));
        let keys = Arc::new(watch::Sender::new(Vec::new()));
        let seen = keys.clone();
        let receive = async move |headers: HeaderMap| {
            seen.send_modify(|keys| keys.push(headers["idempotency-key"].to_str().unwrap().to_owned()));
            let number = seen.borrow().len();
            if number == 1 {
                let _ = released.clone().wait_for(|released| *released).await;
            }
            format!("result {number}")
        };
        tokio::spawn(axum::serve(listener, Router::new().route("/", post(receive))).into_future());
        Self { port, keys, release }
    }

    pub fn effect(&self, deduplicates: bool) -> String {
        format!(
            "[effects.courier]\nkind = 'external'\nurl = 'http://127.0.0.1:{}/'\ndeduplicates = {deduplicates}\n\
             lease = '2s'\nretry_delay = '50ms'\n[[effects.courier.rules]]\nname = 'all'\nsource = 'billing'\ntypes = ['*']",
            self.port
        )
    }

    /// The idempotency key of each request so far.
    pub fn keys(&self) -> Vec<String> {
        self.keys.borrow().clone()
    }

    pub async fn has(&self, requests: usize) {
        testkit::eventually(requests, async || self.keys().len()).await;
    }

    pub fn release(&self) {
        self.release.send_replace(true);
    }
}
