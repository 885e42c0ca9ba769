use std::{
    env, fs,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use config::Document;
use reqwest::RequestBuilder;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use url::Url;

use crate::{init::write_new, send::local_url};

/// How to reach the admin API of `hooklatch dev`, which it leaves beside the configuration.
#[derive(Serialize, Deserialize)]
pub struct DevAccess {
    pub url: String,
    pub token: String,
}

impl DevAccess {
    fn path(config: &Path) -> PathBuf {
        config.with_file_name(".hooklatch").join(config.file_name().unwrap_or_default()).with_extension("admin.json")
    }

    pub fn read(config: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(config)).ok()?).ok()
    }

    pub fn write(&self, config: &Path) -> anyhow::Result<()> {
        let path = Self::path(config);
        write_new(&path.with_file_name(".gitignore"), "*\n", 0o644)?;
        Ok(fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)?
            .write_all(&serde_json::to_vec(self)?)?)
    }
}

pub(super) struct Client {
    url: Url,
    token: String,
    http: reqwest::Client,
    pub wants_json: bool,
}

impl Client {
    pub fn new(config: &Path, url: Option<String>, wants_json: bool) -> anyhow::Result<Self> {
        let token = env::var("HOOKLATCH_TOKEN").ok();
        let (url, token, http) = match url {
            // Parsed here, as an error from the command line's parser would quote a password in it.
            Some(url) => (url.parse().context("--url is not an HTTP URL")?, token, effect::http::client(true)?),
            None => {
                let (url, configured) = locate(config)?;
                (url, token.or(configured), local::http_client())
            }
        };
        let token = token.context(
            "there is no admin token: start `hooklatch dev`, set HOOKLATCH_TOKEN, or provide one of `admin.tokens`",
        )?;
        Ok(Self { url, token, http, wants_json })
    }

    /// Reads the work at `path` until `progress` has nothing more to say of it, and tells that now and then.
    pub async fn follow<T: DeserializeOwned>(
        &self,
        path: &[&str],
        progress: impl Fn(&T) -> Option<String>,
    ) -> anyhow::Result<T> {
        let (mut told, mut look) = (String::new(), 0);
        loop {
            look += 1;
            let work = self.get(path, &()).await?;
            let Some(news) = progress(&work) else { return Ok(work) };
            if look % 20 == 0 && news != told {
                eprintln!("{news}");
                told = news;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> anyhow::Result<T> {
        self.send(self.http.get(self.address(path)?).query(query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> anyhow::Result<T> {
        self.send(self.http.post(self.address(path)?).json(body)).await
    }

    /// Prints JSON, or has `for_people` print it.
    pub fn show<T: Serialize>(&self, value: &T, for_people: impl FnOnce(&T)) {
        if self.wants_json { super::output::raw(&format!("{:#}", serde_json::json!(value))) } else { for_people(value) }
    }

    fn address(&self, path: &[&str]) -> anyhow::Result<Url> {
        let mut url = self.url.clone();
        url.path_segments_mut().ok().context("--url is not an HTTP URL")?.pop_if_empty().push("v1").extend(path);
        Ok(url)
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        let response = request
            .bearer_auth(self.token.trim())
            .timeout(Duration::from_secs(60))
            .send()
            .await
            .map_err(reqwest::Error::without_url);
        let response = response.with_context(|| {
            format!(
                "admin cannot be reached at {}; is `hooklatch dev` or `serve admin` running?",
                self.url.origin().ascii_serialization()
            )
        })?;
        let (status, text) = (response.status(), response.text().await?);
        if !status.is_success() {
            let error =
                serde_json::from_str::<Value>(&text).ok().and_then(|body| Some(body["error"].as_str()?.to_owned()));
            bail!("{} ({status})", effect::program::printable(&error.unwrap_or(text)));
        }
        Ok(serde_json::from_str(if text.is_empty() { "null" } else { &text })?)
    }
}

/// The configuration's address and its most capable token that can be had here, or else those of `dev`.
fn locate(config: &Path) -> anyhow::Result<(Url, Option<String>)> {
    let document = Document::load(config)?;
    let mut settings = admin::Settings::read(&document.root());
    let is_fixed = document.get(&["admin", "listen"]).is_some() && settings.listen.port() != 0;
    settings.tokens.sort_by_key(|token| token.role != admin::Role::Operator);
    let token =
        settings.tokens.iter().find_map(|token| token.secret.resolve().ok()).map(|token| token.expose().to_owned());
    Ok(match DevAccess::read(config) {
        Some(dev) if token.is_none() || !is_fixed => (dev.url.parse()?, token.or(Some(dev.token))),
        _ => (local_url(settings.listen), token),
    })
}
