//! `sandgate policy learn`. Warnings go to stderr, and do not fail it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::Args;
use sandgate_gateway::{EXECD_PORT, POLICY_PORT};
use sandgate_policies::{Base, learn};

use super::log;

#[derive(Args)]
pub(crate) struct Options {
    /// Add to this policy, and keep its secrets, includes, denials and comments
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    /// From `sandgate run --log` or from the server; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
}

pub(super) fn policy(options: &Options) -> anyhow::Result<String> {
    let read = |path: &Path| fs::read(path);
    let base = options.base.as_deref().map(|path| Base::load(path, &read)).transpose()?;
    let flows = log::read(&options.logs)?;
    if flows.is_empty() {
        let outcome = if base.is_some() { "gains nothing" } else { "denies everything" };
        eprintln!("sandgate: warning: the log has no flows, so the policy {outcome}");
    }
    let learned = learn(&flows, base.as_ref(), &[EXECD_PORT, POLICY_PORT])?;
    for warning in &learned.warnings {
        eprintln!("sandgate: warning: {warning}");
    }
    Ok(learned.text)
}
