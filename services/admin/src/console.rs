//! The console's files, served from the binary.

use std::sync::Arc;

use axum::{
    Router,
    http::{HeaderValue, header},
    response::Response,
    routing::get,
};

use crate::Admin;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../console/", $name)))),*] };
}

const FILES: [(&str, &str); 17] = files![
    "index.html",
    "styles/base.css",
    "styles/layout.css",
    "styles/controls.css",
    "styles/data.css",
    "styles/phone.css",
    "icon.svg",
    "main.js",
    "api.js",
    "ui.js",
    "chart.js",
    "overview.js",
    "events.js",
    "timeline.js",
    "attention.js",
    "reconcile.js",
    "replays.js"
];

pub(crate) fn router() -> Router<Arc<Admin>> {
    FILES.into_iter().fold(Router::new(), |router, (name, text)| {
        let (path, kind) = match name.rsplit('.').next() {
            Some("html") => ("/".to_owned(), "text/html; charset=utf-8"),
            Some("css") => (format!("/{name}"), "text/css"),
            Some("svg") => (format!("/{name}"), "image/svg+xml"),
            _ => (format!("/{name}"), "text/javascript"),
        };
        router.route(&path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    })
}

/// The console shows text from payloads. With Trusted Types required and no policy, none of it can become markup.
pub(crate) async fn protect(mut response: Response) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
        base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
