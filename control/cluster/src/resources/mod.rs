//! The custom resources. They are a stored format: they may only gain optional fields.

mod sandbox;

pub(crate) use sandbox::{Sandbox, SandboxSpec, SandboxStatus};
use schemars::{Schema, SchemaGenerator, json_schema};

/// For a field that we check ourselves, so that a mistake in it is reported and not pruned.
fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true })
}
