//! The `sandgate` command. This is the only crate that wires the others together.

#![forbid(unsafe_code)]

mod config;
mod image;
mod keys;
mod policy;
mod preflight;
mod run;
mod serve;
mod workers;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The network edge for AI-agent sandboxes
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the API, the gateway and the egress filter
    Serve {
        /// The server configuration; every key is optional
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Run one command in a throw-away sandbox, with no server
    Run(Box<run::Options>),
    /// Check policy files, and ask them about a request
    #[command(subcommand)]
    Policy(policy::Command),
    /// Pull, load, list and remove the local runtime's images
    #[command(subcommand)]
    Image(image::Command),
    /// Clean up after a `run` once it has ended
    #[command(hide = true)]
    Janitor { dir: PathBuf },
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        // A mistake in a run's options must not look like its command's exit code.
        Err(usage)
            if usage.use_stderr()
                && std::env::args_os().nth(1).is_some_and(|word| word == "run") =>
        {
            eprint!("{usage}");
            return run::OWN_FAILURE.into();
        }
        Err(usage) => usage.exit(),
    };
    let (outcome, failure) = match cli.command {
        Command::Serve { config } => (block_on("info", serve::serve(config)).map(|()| 0), 1),
        Command::Run(options) => (block_on("warn", run::run(*options)), run::OWN_FAILURE),
        Command::Policy(command) => (policy::execute(command), 1),
        Command::Image(command) => (block_on("warn", image::execute(command)).map(|()| 0), 1),
        Command::Janitor { dir } => (block_on("off", run::janitor(dir)).map(|()| 0), 1),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("sandgate: {error:#}");
        failure
    }))
}

fn block_on<T>(
    log_level: &str,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    // These libraries log whatever a client or sandbox makes them, bodies included, without limit.
    let level = std::env::var("SANDGATE_LOG").unwrap_or_else(|_| log_level.to_owned());
    let filter = EnvFilter::new(format!("pingora=off,hickory=off,aya=error,{level}"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        // A log that cannot be written must not take the daemon with it.
        .log_internal_errors(false)
        .init();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
