//! Refuses the fields of a spec that Sandgate does not implement.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::FieldError;

/// Both the controller and the agents check this: an edit that misspells `networkPolicy` must not
/// lift the policy.
pub(crate) fn check_known(unknown: &BTreeMap<String, Value>) -> Result<(), FieldError> {
    for (name, value) in unknown {
        let why = match name.as_str() {
            // OpenSandbox's own definition fills this in, so exported manifests have it.
            "taskResourcePolicyWhenCompleted" if value == "Retain" => continue,
            "taskTemplate" | "shardTaskPatches" | "taskResourcePolicyWhenCompleted" => {
                "tasks are not implemented: give the container a command, or run one through the API"
            }
            "shardPatches" => "this is not implemented: make a batch for each variant",
            _ => "this is not a field that Sandgate knows",
        };
        return Err(FieldError::new(format!("spec.{name}"), why));
    }
    Ok(())
}
