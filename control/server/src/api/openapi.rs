//! `/openapi.json`, put together from the routes' own annotations.

use axum::{Extension, response::IntoResponse};
use bytes::Bytes;
use http::header;
use serde_json::{Value, json};
use utoipa::{OpenApi, openapi};

use super::{error::ErrorBody, handlers::policy};

#[derive(Clone)]
pub(crate) struct Description(Bytes);

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Sandgate",
        description = "The lifecycle API. Its `/v1` routes are served without that prefix too.",
        license(name = "Apache-2.0")
    ),
    components(schemas(ErrorBody, policy::PolicyShape))
)]
struct Base;

/// This description
#[utoipa::path(get, path = "/openapi.json", operation_id = "describe_api",
    responses((status = 200, body = Object)))]
pub(crate) async fn show(
    Extension(Description(text)): Extension<Description>,
) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], text)
}

/// Adds what every route has in common: the key, the errors, and the parameters in its path.
pub(crate) fn assemble(authenticated: openapi::OpenApi, open: openapi::OpenApi) -> Description {
    let open_paths: Vec<String> = open.paths.paths.keys().cloned().collect();
    let mut whole = json!(Base::openapi().merge_from(authenticated).merge_from(open));
    whole["components"]["securitySchemes"] =
        json!({"apiKey": {"type": "apiKey", "in": "header", "name": "OPEN-SANDBOX-API-KEY"}});
    for (path, item) in whole["paths"].as_object_mut().into_iter().flatten() {
        let operations = item.as_object_mut().into_iter().flat_map(|item| item.values_mut());
        for operation in operations {
            complete(path, operation, !open_paths.contains(path));
        }
    }
    Description(whole.to_string().into())
}

fn complete(path: &str, operation: &mut Value, needs_key: bool) {
    if needs_key {
        operation["security"] = json!([{"apiKey": []}]);
    }
    let error = json!({"schema": {"$ref": "#/components/schemas/Error"}});
    operation["responses"]["default"] =
        json!({"description": "A refusal, and why", "content": {"application/json": error}});
    let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
    for name in path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
        if parameters.iter().all(|parameter| parameter["name"] != name) {
            let schema = json!({"type": "string", "minLength": 1});
            parameters
                .push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        }
    }
    operation["parameters"] = parameters.into();
}
