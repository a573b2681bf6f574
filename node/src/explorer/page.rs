//! The explorer's files, which are part of the executable.

use axum::{Router, http::header, routing::get};

/// The page shows names that strangers choose, so it may run and fetch only its own resources.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../../explorer/", $name)))),*] };
}

pub(super) fn router() -> Router {
    let files = files![
        "index.html",
        "explorer.css",
        "icon.svg",
        "main.js",
        "api.js",
        "dom.js",
        "offers.js",
        "tokens.js",
        "charts.js",
        "provider.js",
        "activity.js",
        "vendor/uPlot.iife.min.js",
        "vendor/uPlot.min.css",
    ];
    files.into_iter().fold(Router::new(), |router, (name, text)| {
        let (route, kind) = match name.rsplit('.').next() {
            Some("html") => ("/".to_owned(), "text/html; charset=utf-8"),
            Some("css") => (format!("/explorer/{name}"), "text/css; charset=utf-8"),
            Some("svg") => (format!("/explorer/{name}"), "image/svg+xml"),
            _ => (format!("/explorer/{name}"), "text/javascript; charset=utf-8"),
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(&route, get(async move || (headers, text)))
    })
}
