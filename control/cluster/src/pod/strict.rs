//! Reads a template without losing any of it. The API server does not check a template inside a
//! custom resource, and the Kubernetes types drop what they do not know.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

use crate::error::FieldError;

pub(crate) fn read(given: &Value) -> Result<PodTemplateSpec, FieldError> {
    let template: PodTemplateSpec = serde_path_to_error::deserialize(given)
        .map_err(|error| FieldError::new(error.path(), error.inner()))?;
    match first_lost(given, &json!(template)) {
        Some(path) => Err(FieldError::new(&path[1..], "this is not a field that Sandgate knows")),
        None => Ok(template),
    }
}

/// The path of something that `given` has and `kept` lacks.
fn first_lost(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields.iter().find_map(|(name, value)| {
            let rest = match kept.get(name) {
                Some(kept) => first_lost(value, kept)?,
                None if value.is_null() => return None,
                None => String::new(),
            };
            Some(format!(".{name}{rest}"))
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            Some(format!("[{index}]{}", first_lost(item, &kept[index])?))
        }),
        _ => None,
    }
}
