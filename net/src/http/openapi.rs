//! Serves an API's OpenAPI document, with the errors and security schemes that all routes share.

use axum::{Json, Router, routing::get};
use utoipa::{
    ToSchema,
    openapi::{
        Content, OpenApi, Ref, ResponseBuilder,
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
    let refusal = Content::new(Some(Ref::from_schema_name(Refusal::name())));
    let refusal = ResponseBuilder::new()
        .description("A refusal")
        .content("application/json", refusal)
        .build();
    for item in document.paths.paths.values_mut() {
        for operation in
            [&mut item.get, &mut item.post, &mut item.put, &mut item.delete].into_iter().flatten()
        {
            let answers = &mut operation.responses.responses;
            answers
                .extend(["4XX", "5XX"].map(|status| (status.to_owned(), refusal.clone().into())));
            operation.tags = None;
        }
    }
    let member = ApiKeyValue::with_description(
        "Gpumart-Member",
        "On a private network: `gpumart network token`.",
    );
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("member", SecurityScheme::ApiKey(ApiKey::Header(member)));
    components
        .add_security_scheme("lease", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    Router::new().route("/openapi.json", get(async move || Json(document)))
}
