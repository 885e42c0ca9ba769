//! The admin API, its commands and its console.

mod api;
mod changed_rules;
mod console;
mod decisions;
mod replays;
mod retention;
mod scale;
mod traces;

use serde_json::Value;
use testkit::local::{free_port, http_client};

use crate::rig::*;

/// The top of a configuration that has admin.
pub fn admin() -> String {
    let tokens = "[{ name = 'ada', role = 'operator', secret = 'operator-token' }, { name = 'vic', role = 'viewer', secret = 'viewer-token' }]";
    format!("admin.listen = '127.0.0.1:{}'\nadmin.tokens = {tokens}", free_port())
}

impl Rig {
    /// Runs a command with `--json`.
    pub async fn ask(&self, line: &str) -> Value {
        let output = tokio::process::Command::from(self.command(&format!("{line} --json"))).output().await.unwrap();
        assert!(
            output.status.success(),
            "`{line}` failed: {}{}",
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr)
        );
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// The key of the effect's one action that `filter` lists.
    pub async fn action(&self, filter: &str) -> String {
        let page = self.ask(&format!("actions {filter}")).await;
        assert_eq!(page["items"].as_array().unwrap().len(), 1, "{page:#}");
        page["items"][0]["key"].as_str().unwrap().to_owned()
    }
}

impl Service {
    fn admin(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        http_client().request(method.parse().unwrap(), format!("http://{}{path}", self.address("admin")))
    }

    async fn read(&self, path: &str) -> Value {
        let (status, body) = answer(self.admin("GET", path).bearer_auth("operator-token")).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }
}

/// Leaves the mail of `event` unknown, though it is in the mailbox. Gives the running services.
async fn with_unknown_mail(rig: &Rig, event: &Value) -> (Service, testkit::Proxy) {
    let smtp = testkit::Proxy::start(rig.mailpit.smtp_port).await;
    let mut command = rig.command("serve all");
    command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port));
    let all = rig.start(command).await;
    smtp.hold(testkit::Direction::ToClient, "queued as");
    all.deliver(event).await;
    smtp.holding().await;
    smtp.cut();
    rig.settle(&["inbox", "mail"]).await;
    (all, smtp)
}
