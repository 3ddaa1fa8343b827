//! `sandgate policy`: what a file says, without root and without a network.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::Subcommand;

use sandgate_policies::{Action, Layer, Policy, PolicyFile, Probe, SourceError, Verdict};
use sandgate_server::Catalog;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Validate files, and run their [[test]] entries
    Check {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Print the verdict on a request, and the rule behind it
    Explain {
        file: PathBuf,
        /// "METHOD URL", tcp://HOST:PORT or udp://HOST:PORT
        request: String,
        #[arg(long)]
        json: bool,
    },
}

/// Returns the exit code.
pub(crate) fn execute(command: Command) -> anyhow::Result<u8> {
    let mut out = io::stdout().lock();
    match command {
        Command::Check { files } => {
            let mut failed = false;
            for path in &files {
                match check(path) {
                    Ok(tests) => {
                        writeln!(out, "{}: ok, {tests} of {tests} tests pass", path.display())?
                    }
                    Err(faults) => {
                        failed = true;
                        faults.iter().for_each(|fault| eprintln!("{fault}"));
                    }
                }
            }
            Ok(failed.into())
        }
        Command::Explain { file, request, json } => {
            let probe: Probe = request.parse()?;
            let policy = alone(load(&file)?.1);
            let verdict = policy.explain(&probe);
            let (action, rule) = (action(verdict).as_str(), verdict.rule);
            match (json, verdict.audited) {
                (true, audit) => writeln!(
                    out,
                    "{}",
                    serde_json::json!({"verdict": action, "rule": rule, "audit": audit})
                )?,
                (false, true) => writeln!(out, "{action}: {rule} (audit mode lets it through)")?,
                (false, false) => writeln!(out, "{action}: {rule}")?,
            }
            Ok(0)
        }
    }
}

/// The number of tests, all of which passed.
fn check(path: &Path) -> Result<usize, Vec<String>> {
    let (file, layer) = load(path).map_err(|error| vec![error.to_string()])?;
    let name = path.display();
    if file.denies_names_by_exception() {
        eprintln!(
            "{name}: warning: denying a name under default = \"allow\" is best effort, since a client can use its address"
        );
    }
    let policy = alone(layer);
    let failures: Vec<String> = (file.tests.iter())
        .filter_map(|(line, test)| {
            let verdict = policy.explain(&test.request);
            let (request, expected, got) =
                (&test.request, test.expect.as_str(), action(verdict).as_str());
            (got != expected).then(|| {
                format!(
                    "{name}:{line}: {request}: expected {expected}, got {got}: {}",
                    verdict.rule
                )
            })
        })
        .collect();
    if failures.is_empty() { Ok(file.tests.len()) } else { Err(failures) }
}

fn load(path: &Path) -> Result<(PolicyFile, Layer), SourceError> {
    let file = Catalog::read(path)?;
    let layer = file.compile().map_err(|error| SourceError::new(path, error))?;
    Ok((file, layer))
}

fn alone(layer: Layer) -> Policy {
    Policy::new(vec![Arc::new(layer)], Arc::default())
}

/// What the rules say, whether or not audit mode softens it.
fn action(verdict: Verdict) -> Action {
    if verdict.allowed && !verdict.audited { Action::Allow } else { Action::Deny }
}
