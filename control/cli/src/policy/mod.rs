//! `sandgate policy`: what a file says, without root and without a sandbox.

mod check;
mod diff;
mod explain;
mod learn;
mod log;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::Subcommand;
use sandgate_policies::{Layer, Policy, PolicyFile, Preset, SCHEMA, SourceError};
use sandgate_server::Catalog;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Validate files, run their [[test]] entries, and warn of shadowed or very broad rules
    Check {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Print the verdict on a request, and the rule behind it
    Explain(explain::Options),
    /// Print the narrowest policy that allows what a flow log let through
    Learn(learn::Options),
    /// Print what NEW opens and closes
    Diff {
        old: PathBuf,
        new: PathBuf,
        /// Also list the flows of this log whose verdict changes; - is standard input
        #[arg(long)]
        log: Option<PathBuf>,
        #[arg(long)]
        json: bool,
    },
    /// List the built-in presets, or print one
    Presets {
        name: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Print a JSON Schema of policy files, for editors
    Schema,
}

/// Returns the exit code.
pub(crate) fn execute(command: Command) -> anyhow::Result<u8> {
    let text = match command {
        Command::Check { files } => return Ok(check::all(&files)?),
        Command::Explain(options) => explain::describe(&options)?,
        Command::Learn(options) => learn::policy(&options)?,
        Command::Diff { old, new, log, json } => diff::describe(&old, &new, log, json)?,
        Command::Presets { name, json } => {
            presets(name.as_deref().map(Preset::named).transpose()?, json)
        }
        Command::Schema => SCHEMA.to_owned(),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

fn presets(chosen: Option<Preset>, json: bool) -> String {
    let describe = |preset: &Preset| json!({"name": preset.name, "summary": preset.summary(), "text": preset.text});
    match (chosen, json) {
        (Some(preset), false) => preset.text.to_owned(),
        (Some(preset), true) => format!("{}\n", describe(&preset)),
        (None, false) => Preset::ALL
            .iter()
            .map(|preset| format!("preset:{:13}{}\n", preset.name, preset.summary()))
            .collect(),
        (None, true) => format!("{}\n", Value::from_iter(Preset::ALL.iter().map(describe))),
    }
}

fn load(path: &Path) -> Result<(PolicyFile, Layer), SourceError> {
    let file = Catalog::read(path)?;
    let layer = file.compile().map_err(|error| SourceError::new(path, error))?;
    Ok((file, layer))
}

fn alone(layer: Layer) -> Policy {
    Policy::new(vec![Arc::new(layer)], Arc::default())
}
