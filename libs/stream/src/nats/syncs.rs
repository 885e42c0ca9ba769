//! Whether NATS writes a message to its disk before it acknowledges it. By default it does so every two minutes, and an
//! ordinary client cannot see the setting.

use std::time::Duration;

use serde_json::Value;
use url::Url;

use crate::Settings;

const REMEDY: &str = "set `jetstream { sync_interval: always }` on every NATS server";

/// The risk, with its remedy.
pub(super) async fn risk(settings: &Settings) -> Option<String> {
    let Some(url) = &settings.monitor_url else {
        return (!settings.syncs).then(|| {
            format!(
                "it is not known whether NATS syncs its disk; {REMEDY}, and then either `stream.monitor_url` to its \
                 monitoring port, such as \"http://nats:8222\", or `stream.syncs = true`"
            )
        });
    };
    let syncs = async { ask(url.resolve().map_err(|fault| fault.to_string())?).await };
    match syncs.await {
        Ok(true) => None,
        Ok(false) => {
            Some(format!("NATS acknowledges before it syncs its disk; {REMEDY}, or `stream.accept_loss = true`"))
        }
        Err(_) if settings.syncs => None,
        Err(error) => Some(format!("`stream.monitor_url` does not show whether NATS syncs its disk: {error}")),
    }
}

async fn ask(mut url: Url) -> Result<bool, String> {
    url.set_path(&format!("{}/jsz", url.path().trim_end_matches('/').trim_end_matches("/jsz")));
    let answer = async {
        let client = reqwest::Client::builder().timeout(Duration::from_secs(2)).build()?;
        client.get(url).send().await?.error_for_status()?.json::<Value>().await
    };
    let answer = answer.await.map_err(|error| telemetry::chain(&error.without_url()))?;
    let config = answer["config"].as_object().ok_or("its answer has no JetStream settings")?;
    Ok(config.get("sync_always") == Some(&Value::Bool(true)))
}
