//! The custom resources. They are a stored format: they may only gain optional fields.

mod batch;
mod pool;
mod sandbox;
mod unknown;

pub(crate) use batch::{
    AppliedSpec, BatchSandbox, BatchStatus, Member, NodeReport, Phase, Termination,
};
use kube::CustomResourceExt;
pub(crate) use pool::{Capacity, Pool, PoolSpec, PoolStatus, RateLimit};
pub(crate) use sandbox::{Sandbox, SandboxSpec, SandboxStatus};
use schemars::{Schema, SchemaGenerator, json_schema};
pub(crate) use unknown::check_known;

/// The definitions of all three, as a YAML stream whose documents are JSON.
pub fn definitions() -> String {
    let document = |definition| {
        let json = serde_json::to_string_pretty(&definition).expect("a definition is plain data");
        format!("---\n{json}\n")
    };
    [Sandbox::definition(), BatchSandbox::crd(), Pool::crd()].map(document).concat()
}

/// For a field that we check ourselves, so that a mistake in it is reported and not pruned.
fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true })
}
