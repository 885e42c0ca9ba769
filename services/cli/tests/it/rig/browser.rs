//! Real Chromium, driven over WebDriver.

use std::{path::Path, process::Command};

use serde_json::{Value, json};
use testkit::{
    local::{Daemon, Signal, free_port, http_client},
    tools, until,
};

pub struct Browser {
    session: String,
    _driver: Daemon,
    _chromium: Daemon,
}

impl Browser {
    /// The browser is our own child rather than the driver's, so that it ends with the test.
    pub async fn start(folder: &Path) -> Self {
        let (debug_port, port) = (free_port(), free_port());
        let mut command = Command::new(tools().program("chromium", "chromium").unwrap());
        command.args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
            "--no-proxy-server",
        ]);
        command.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]);
        command.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        command
            .arg(format!("--remote-debugging-port={debug_port}"))
            .arg(format!("--user-data-dir={}", folder.join("profile").display()));
        let mut chromium = Daemon::new(command, &folder.join("chromium.log"), Signal::SIGTERM);
        chromium.start_until("DevTools listening").await.unwrap();

        let mut command = Command::new(tools().program("chromium", "chromedriver").unwrap());
        command.arg(format!("--port={port}"));
        let mut driver = Daemon::new(command, &folder.join("chromedriver.log"), Signal::SIGKILL);
        driver.start_until("started successfully").await.unwrap();

        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver, _chromium: chromium };
        let options = json!({ "goog:chromeOptions": { "debuggerAddress": format!("127.0.0.1:{debug_port}") }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": options } })).await.unwrap();
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn call(&self, path: &str, body: Value) -> Result<Value, Value> {
        let response = http_client().post(format!("{}{path}", self.session)).json(&body).send().await.unwrap();
        let (is_ok, mut answer) = (response.status().is_success(), response.json::<Value>().await.unwrap());
        if is_ok { Ok(answer["value"].take()) } else { Err(answer["value"]["message"].take()) }
    }

    /// Tries until the element is there and takes the command. Pages are drawn again as their data changes.
    async fn on(&self, xpath: &str, command: &str, body: Value) {
        let attempt = async || {
            let element = self.call("/element", json!({ "using": "xpath", "value": xpath })).await?;
            self.call(
                &format!(
                    "/element/{}/{command}",
                    element.as_object().unwrap().values().next().unwrap().as_str().unwrap()
                ),
                body.clone(),
            )
            .await
        };
        until(attempt, Result::is_ok).await.unwrap();
    }

    pub async fn click(&self, text: &str) {
        self.on(&format!("//*[self::a or self::button][starts-with(., '{text}')]"), "click", json!({})).await;
    }

    /// Types into a field, and presses Enter.
    pub async fn submit(&self, name: &str, text: &str) {
        self.on(&format!("//input[@name='{name}']"), "value", json!({ "text": format!("{text}\u{e007}") })).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await.unwrap()
    }

    pub async fn shows(&self, text: &str) {
        until(async || self.evaluate("document.body.innerText").await, |page| page.as_str().unwrap().contains(text))
            .await;
    }
}
