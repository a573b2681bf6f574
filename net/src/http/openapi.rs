//! Serves an API's OpenAPI document, with the errors and security schemes that all routes share.

use axum::{Json, Router, routing::get};
use utoipa::{
    ToSchema,
    openapi::{
        Content, OpenApi, PathItem, Ref, RefOr, ResponseBuilder,
        security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::error::Refusal;

#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(Refusal)))]
struct Common;

/// Serves `/openapi.json`.
pub fn router(mut document: OpenApi) -> Router {
    document.merge(<Common as utoipa::OpenApi>::openapi());
    let content = Content::new(Some(Ref::from_schema_name(Refusal::name())));
    let refusal = ResponseBuilder::new().description("A refusal");
    let refusal = refusal.content("application/json", content).build();
    let refusals = ["4XX", "5XX"].map(|status| (status.to_owned(), RefOr::T(refusal.clone())));
    for PathItem { get, post, put, delete, .. } in document.paths.paths.values_mut() {
        for operation in [get, post, put, delete].into_iter().flatten() {
            operation.responses.responses.extend(refusals.clone());
            operation.tags = None;
        }
    }
    let hint = "On a private network: `gpumart network token`.";
    let member = ApiKey::Header(ApiKeyValue::with_description("Gpumart-Member", hint));
    let lease = Http::new(HttpAuthScheme::Bearer);
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("member", SecurityScheme::ApiKey(member));
    components.add_security_scheme("lease", SecurityScheme::Http(lease));
    Router::new().route("/openapi.json", get(async move || Json(document)))
}
