use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use effect::program::{PayloadArguments, printable};
use providers::{Draft, Source, Verifier};
use reqwest::StatusCode;
use url::Url;

use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    payload: PayloadArguments,
    /// Where ingress is, if not at `ingress.listen`, such as https://hooks.example.com
    #[arg(long)]
    url: Option<String>,
}

impl Arguments {
    pub async fn run(self, settings: &Settings) -> anyhow::Result<bool> {
        let (source, draft) = self.payload.read(&settings.shared.sources)?;
        let (client, base) = match self.url {
            Some(url) => (
                reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?,
                url.parse().context("--url is not an HTTP URL")?,
            ),
            None => (local::http_client(), local_url(settings.ingress.listen)),
        };
        let events = source.preview(draft.clone());
        let status = post(&client, base, source, draft).await?;

        println!("{status}");
        for event in events.iter().filter(|_| status.is_success()) {
            let quarantine = if event.quarantine_reason.is_empty() { "" } else { "  quarantined: " };
            println!(
                "{}",
                printable(&format!("  {} {}{quarantine}{}", event.event_id, event.event_type, event.quarantine_reason))
            );
        }
        Ok(status.is_success())
    }
}

/// How to reach, from this machine, a service that listens on `address`.
pub fn local_url(mut address: SocketAddr) -> Url {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}").parse().expect("a socket address is a valid authority")
}

/// Signs the draft and posts it. A `url` without a path gets the source's.
pub async fn post(
    client: &reqwest::Client,
    mut url: Url,
    source: Arc<Source>,
    draft: Draft,
) -> anyhow::Result<StatusCode> {
    if url.path() == "/" {
        url.set_path(&format!("/hooks/{}", source.name));
    }
    let request = Verifier::new(source)?.sign(draft).context("the source has only public keys, which cannot sign")?;
    url.set_query(request.query.as_deref());
    let response =
        client.post(url).headers(request.headers).body(request.body).timeout(Duration::from_secs(60)).send().await;
    Ok(response
        .context("ingress cannot be reached; is `hooklatch dev` or `hooklatch serve ingress` running?")?
        .status())
}
