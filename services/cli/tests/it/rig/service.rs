use std::{path::Path, process::Command};

use reqwest::{Client, RequestBuilder};
use serde_json::Value;
use testkit::{
    local::{Daemon, Signal, free_port, http_client},
    until,
};

use super::{TOKEN, stripe};

/// A running `serve` process.
pub struct Service {
    pub daemon: Daemon,
    client: Client,
    monitor_port: u16,
}

impl Service {
    /// Waits only until it listens.
    pub async fn spawn(mut command: Command, folder: &Path) -> Self {
        let monitor_port = free_port();
        command.args(["--monitor-listen", &format!("127.0.0.1:{monitor_port}")]);
        let mut daemon = Daemon::new(command, &folder.join(format!("service-{monitor_port}.log")), Signal::SIGKILL);
        daemon.start_until("listening").await.unwrap();
        Self { daemon, client: http_client(), monitor_port }
    }

    pub async fn ready(&self) {
        until(
            async || self.monitor("readyz").await,
            |(status, report)| *status == 200 && report.contains("ok") && !report.contains("starting"),
        )
        .await;
    }

    /// Waits until `/readyz` says `text`, and gives its status.
    pub async fn reports(&self, text: &str) -> u16 {
        until(async || self.monitor("readyz").await, |(_, report)| report.contains(text)).await.0
    }

    pub async fn monitor(&self, path: &str) -> (u16, String) {
        answer(self.client.get(format!("http://127.0.0.1:{}/{path}", self.monitor_port))).await
    }

    /// The address that the process logged for one of its listeners.
    pub fn address(&self, service: &str) -> String {
        let log = self.daemon.log();
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.rfind(|line| line["service"] == service).expect(&log)["address"].as_str().unwrap().to_owned()
    }

    pub fn request(&self, source: &str) -> RequestBuilder {
        self.client.post(format!("http://{}/hooks/{source}", self.address("ingress")))
    }

    /// A request that is signed as Stripe would sign it now.
    pub fn signed(&self, source: &str, body: impl ToString) -> RequestBuilder {
        let body = body.to_string();
        self.request(source)
            .header("stripe-signature", stripe::signature(stripe::SECRET, stripe::now(), body.as_bytes()))
            .body(body)
    }

    pub async fn deliver_to(&self, source: &str, event: impl ToString) {
        assert_eq!(answer(self.signed(source, event)).await, (200, String::new()));
    }

    pub async fn deliver(&self, event: impl ToString) {
        self.deliver_to("billing", event).await;
    }

    pub fn entitlements(&self, tenant: &str, subject: &str) -> RequestBuilder {
        self.client.get(format!("http://{}/v1/entitlements/{tenant}/{subject}", self.address("entitlement")))
    }

    pub async fn features(&self, tenant: &str, subject: &str) -> Vec<String> {
        let response = self.entitlements(tenant, subject).bearer_auth(TOKEN).send().await.unwrap();
        let mut access: Value = response.error_for_status().unwrap().json().await.unwrap();
        serde_json::from_value(access["features"].take()).unwrap()
    }

    pub fn kill(mut self) {
        self.daemon.end(Signal::SIGKILL);
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub async fn stop(mut self) {
        self.daemon.signal(Signal::SIGTERM);
        self.exits().await;
    }

    pub async fn exits(mut self) {
        let status = until(async || self.daemon.exit_status(), Option::is_some).await.unwrap();
        assert!(status.success(), "{status}");
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.daemon.log());
        }
    }
}

/// The status and body, or 0 and the error.
pub async fn answer(request: RequestBuilder) -> (u16, String) {
    match request.send().await {
        Ok(response) => (response.status().as_u16(), response.text().await.unwrap_or_default()),
        Err(error) => (0, format!("{error:?}")),
    }
}
