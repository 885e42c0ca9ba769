//! The admin API, and the console that is built on it. Each resource's module holds its routes and its types.
//!
//! Admin reads every ledger, and gives the machine people's decisions. It never touches a destination or an effect's own
//! tables: the effect does that.

pub mod actions;
mod auth;
pub mod chain;
mod console;
pub mod decisions;
pub mod effects;
mod error;
pub mod events;
pub mod explain;
pub mod quarantine;
pub mod query;
pub mod recovery;
pub mod replays;
mod selection;
pub mod status;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::Request,
    http::Method,
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use config::{Named, Section};
use consumer::{Marks, Shared};
use futures_util::future::join_all;
use ledger::Ledger;
use providers::Sources;
use stream::Stream;
use telemetry::Process;
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
};
use utoipa_axum::router::OpenApiRouter;

pub use crate::auth::{Role, Token};
use crate::{
    auth::Viewer,
    error::{Error, Result},
};

/// The table `[admin]`.
#[derive(Clone)]
pub struct Settings {
    pub listen: SocketAddr,
    pub tokens: Vec<Token>,
    trace_url: Option<config::Secret<url::Url>>,
}

impl Settings {
    pub fn read(root: &Section) -> Self {
        let section = root.section("admin");
        Self {
            listen: section.optional("listen").unwrap_or(([127, 0, 0, 1], 8081).into()),
            tokens: section.list("tokens").iter().filter_map(Token::read).collect(),
            trace_url: section.secret("trace_url", providers::parse_url),
        }
    }
}

struct Admin {
    tokens: Vec<auth::Key>,
    trace_url: Option<url::Url>,
    sources: Sources,
    stream: Arc<dyn Stream>,
    inbox: Ledger,
    effects: Vec<Effect>,
    /// Those of every ledger.
    marks: Vec<Marks>,
}

struct Effect {
    name: Named,
    ledger: Ledger,
}

type State = axum::extract::State<Arc<Admin>>;

impl Admin {
    fn effect(&self, name: &str) -> Result<&Effect> {
        let known = || Vec::from_iter(self.effects.iter().map(|effect| effect.name.name.as_str())).join(", ");
        let found = self.effects.iter().find(|effect| effect.name.name == name);
        found.ok_or_else(|| Error::NotFound(format!("there is no effect {name:?}; the effects are: {}", known())))
    }

    /// The named effect, or all of them.
    fn effects_named(&self, name: Option<&str>) -> Result<Vec<&Effect>> {
        name.map_or_else(|| Ok(self.effects.iter().collect()), |name| Ok(vec![self.effect(name)?]))
    }

    /// Ledgers know a source by its name in keys. One that was retired has no other.
    fn source_key(&self, name: &str) -> String {
        self.sources
            .with_facts()
            .find(|source| source.name == name)
            .map_or(name, |source| &source.scope.source)
            .to_owned()
    }

    fn source_name(&self, key: &str) -> String {
        self.sources
            .with_facts()
            .find(|source| source.scope.source == key)
            .map_or(key, |source| &source.name)
            .to_owned()
    }
}

#[derive(OpenApi)]
#[openapi(info(
    title = "hooklatch admin API",
    description = "Changes and payloads need the operator role. Lists are paged by cursor."
))]
struct Document;

/// Starts serving, and gives the address. `effects` are all of them, external ones too, each with its database.
pub fn start(
    settings: &Settings,
    shared: &Shared,
    effects: &[(Named, ledger::Settings)],
    stream: Arc<dyn Stream>,
    process: &mut Process,
) -> anyhow::Result<SocketAddr> {
    anyhow::ensure!(
        !settings.tokens.is_empty(),
        r#"admin needs a token: add `admin.tokens = [{{ name = "ops", role = "operator", secret = {{ env = "ADMIN_TOKEN" }} }}]`"#
    );
    let effect = |(name, database): &(Named, ledger::Settings)| {
        Ok(Effect { name: name.clone(), ledger: database.effect(&name.key)? })
    };
    let (inbox, effects) =
        (shared.database.inbox()?, effects.iter().map(effect).collect::<Result<Vec<_>, config::Fault>>()?);
    let of_effects = effects.iter().map(|effect| Marks::new(&effect.consumer(), &effect.ledger, stream.clone()));
    let admin = Arc::new(Admin {
        marks: of_effects.chain([Marks::new("inbox", &inbox, stream.clone())]).collect(),
        tokens: settings.tokens.iter().map(Token::resolve).collect::<Result<_, _>>()?,
        trace_url: settings.trace_url.as_ref().map(|url| url.resolve()).transpose()?,
        sources: shared.sources.clone(),
        stream,
        inbox,
        effects,
    });

    let listener = telemetry::listen("admin", settings.listen)?;
    let address = listener.local_addr()?;
    let router = router().layer(middleware::from_fn_with_state(admin.clone(), relay_marks));
    let server = axum::serve(listener, router.with_state(admin.clone()));
    let server = server.with_graceful_shutdown(process.shutdown.clone().cancelled_owned());
    process.spawn(async { drop(server.await) });
    process.spawn(replays::run(admin, process.shutdown.clone()));
    // It is ready without its ledgers, since showing that they are down is part of its job.
    process.health.condition("admin", true).ok();
    Ok(address)
}

/// A change that was answered should outlast a restore, also while its effect is not running. If the broker or a ledger is
/// down, the marks stay stored, and the consumer relays them later.
async fn relay_marks(admin: State, request: Request, next: Next) -> Response {
    let is_change = request.method() == Method::POST;
    let response = next.run(request).await;
    if is_change && response.status().is_success() {
        let _ = tokio::time::timeout(Duration::from_secs(2), join_all(admin.marks.iter().map(Marks::relay))).await;
    }
    response
}

fn router() -> Router<Arc<Admin>> {
    let resources = [
        auth::router(),
        status::router(),
        events::router(),
        explain::router(),
        actions::router(),
        decisions::router(),
        quarantine::router(),
        replays::router(),
        effects::router(),
        recovery::router(),
    ];
    let (api, mut document) = resources
        .into_iter()
        .fold(OpenApiRouter::with_openapi(Document::openapi()), OpenApiRouter::merge)
        .split_for_parts();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let api = api.route("/v1/openapi.json", get(async move |_: Viewer| Json(document)));
    api.merge(console::router()).layer(middleware::map_response(console::protect))
}
