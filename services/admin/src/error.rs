use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) enum Error {
    Unauthorized,
    Forbidden(&'static str),
    Invalid(String),
    NotFound(String),
    Unavailable(String),
    /// Another process changed the same rows, and trying again will work.
    Race,
}

impl From<ledger::Error> for Error {
    fn from(error: ledger::Error) -> Self {
        if error.is_race() { Self::Race } else { Self::Unavailable(error.to_string()) }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        ledger::Error::from(error).into()
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Unauthorized => f.write_str("a valid bearer token is needed"),
            Self::Race => write!(f, "{}; try again", ledger::Error::Race),
            Self::Forbidden(message) => f.write_str(message),
            Self::Invalid(message) | Self::NotFound(message) | Self::Unavailable(message) => f.write_str(message),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, code) = match self {
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid"),
            Self::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            Self::Unavailable(_) | Self::Race => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        };
        let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(json!({ "code": code, "error": self.to_string() }))).into_response()
    }
}

/// Bounds the reading of one ledger, so that a silent one does not hide the others.
pub(crate) async fn promptly<T>(read: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(std::time::Duration::from_secs(8), read).await;
    result.unwrap_or_else(|_| Err(ledger::Error::Unreachable.into()))
}
