//! Who is asking. A handler that takes [`Viewer`] or [`Operator`] cannot run without a token.
//!
//! The console trades its token for a cookie that scripts cannot read. The cookie is signed with the token itself,
//! so every replica accepts it, and changing the token ends its sessions.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::FromRequestParts,
    http::{HeaderMap, header, request::Parts},
    response::IntoResponse,
};
use config::{Hidden, Name, Secret, Section};
use jiff::Timestamp;
use ring::hmac;
use serde::Serialize;
use subtle::ConstantTimeEq;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Admin, Error, Result};

const COOKIE: &str = "hooklatch_session";
const SHORTEST_TOKEN: usize = 12;
const SESSION_SECONDS: i64 = 12 * 3600;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    Operator,
}

/// An entry of `admin.tokens`.
#[derive(Clone)]
pub struct Token {
    pub name: String,
    pub role: Role,
    pub secret: Secret,
}

impl Token {
    pub(crate) fn read(section: &Section) -> Option<Self> {
        let name = section.required::<Name>("name", "\"ops\"");
        let role = section.required_choice("role", &[("viewer", Role::Viewer), ("operator", Role::Operator)]);
        let parse = |text: &str| match text.chars().count() {
            ..SHORTEST_TOKEN => Err(format!(
                "a token of fewer than {SHORTEST_TOKEN} characters can be guessed; make one with `openssl rand -hex 24`"
            )),
            _ => Hidden::parse(text),
        };
        Some(Self { secret: section.required_secret("secret", parse)?, name: name?.0, role: role? })
    }

    pub(crate) fn resolve(&self) -> Result<Key, config::Fault> {
        Ok(Key { name: self.name.clone(), role: self.role, secret: self.secret.resolve()? })
    }
}

#[derive(Clone)]
pub(crate) struct Key {
    pub name: String,
    pub role: Role,
    secret: Hidden,
}

impl Key {
    fn sign(&self, purpose: &str, expires: i64) -> String {
        hex::encode(hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, self.secret.expose().as_bytes()),
            format!("{purpose} {expires}").as_bytes(),
        ))
    }
}

pub(crate) struct Viewer {
    pub key: Key,
    /// When the session ends, if the request came with its cookie.
    session: Option<i64>,
}

/// Its name goes on record with each change.
pub(crate) struct Operator(pub String);

fn equal(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

impl FromRequestParts<Arc<Admin>> for Viewer {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self> {
        if let Some((_, token)) = text(&parts.headers, "authorization")
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        {
            let key =
                admin.tokens.iter().find(|key| equal(key.secret.expose(), token.trim())).ok_or(Error::Unauthorized)?;
            return Ok(Self { key: key.clone(), session: None });
        }
        let session = || {
            let cookie = text(&parts.headers, "cookie")
                .split(';')
                .find_map(|cookie| cookie.trim().strip_prefix(COOKIE)?.strip_prefix('='))?;
            let (expires, signature) = cookie.split_once('.')?;
            let expires = expires.parse().ok().filter(|expires| *expires > Timestamp::now().as_second())?;
            Some((admin.tokens.iter().find(|key| equal(&key.sign("session", expires), signature))?, expires))
        };
        let (key, expires) = session().ok_or(Error::Unauthorized)?;
        // A browser sends the cookie along with any page's request, but only the console can read this token.
        if !parts.method.is_safe() && !equal(text(&parts.headers, "x-csrf-token"), &key.sign("csrf", expires)) {
            return Err(Error::Forbidden("the CSRF token is missing or wrong"));
        }
        Ok(Self { key: key.clone(), session: Some(expires) })
    }
}

impl FromRequestParts<Arc<Admin>> for Operator {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self> {
        let Viewer { key, .. } = Viewer::from_request_parts(parts, admin).await?;
        if key.role != Role::Operator {
            return Err(Error::Forbidden("this needs the operator role"));
        }
        // Changes are dated by this process's clock, so with a wrong one it makes none. An inbox that is down is no reason
        // to refuse one, such as the pause of an effect in another database.
        let check = async { ledger::manifest::check_clock(&mut admin.inbox.begin().await?).await };
        match tokio::time::timeout(Duration::from_secs(1), check).await {
            Ok(Err(error @ ledger::Error::Clock(_))) => Err(error.into()),
            _ => Ok(Self(key.name)),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Identity {
    name: String,
    role: Role,
    /// For the header `X-CSRF-Token`, in a console session.
    csrf_token: Option<String>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    // A session changes nothing in hooklatch, and is the console's business rather than the API's.
    OpenApiRouter::new().routes(routes!(me)).route("/session", axum::routing::post(sign_in).delete(sign_out))
}

/// Whose token this is
#[utoipa::path(get, path = "/v1/me", responses((status = OK, body = Identity)))]
async fn me(Viewer { key, session }: Viewer) -> Json<Identity> {
    Json(Identity { csrf_token: session.map(|expires| key.sign("csrf", expires)), name: key.name, role: key.role })
}

async fn sign_in(Viewer { key, session }: Viewer, headers: HeaderMap) -> impl IntoResponse {
    // Only the token itself starts a session, so a stolen cookie cannot be kept alive.
    let expires = session.unwrap_or(Timestamp::now().as_second() + SESSION_SECONDS);
    let secure = if text(&headers, "origin").starts_with("https:") { "; Secure" } else { "" };
    let value = format!("{expires}.{}", key.sign("session", expires));
    [(
        header::SET_COOKIE,
        format!("{COOKIE}={value}; Max-Age={SESSION_SECONDS}; Path=/; HttpOnly; SameSite=Strict{secure}"),
    )]
}

async fn sign_out(_: Viewer) -> impl IntoResponse {
    [(header::SET_COOKIE, format!("{COOKIE}=; Max-Age=0; Path=/"))]
}
