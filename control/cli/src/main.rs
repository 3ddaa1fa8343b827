//! The `sandgate` command. This is the only crate that wires the others together.
//!
//! Each command has a module or a folder. They share `launch`, which sets up the log and the
//! runtime, `otel`, `node`, which prepares this machine and this process, and `config`.

#![forbid(unsafe_code)]

mod arguments;
mod client;
mod cluster;
mod config;
mod docker_login;
mod image;
mod launch;
mod maintenance;
mod node;
mod otel;
mod policy;
mod run;
mod run_socket;
mod serve;
mod setup;
mod table;
mod upgrade;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use launch::block_on;
use node::privileges;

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
        /// Take the node from the server that has it. An upgrade starts the new process so
        #[arg(long, hide = true)]
        take_over: bool,
    },
    /// Have the binary on disk take over from the running server, with no connection dropped
    Reload {
        /// The server's configuration
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Run one command in a throw-away sandbox, with no server
    Run(Box<run::Options>),
    #[command(flatten)]
    Client(client::Command),
    /// Check policy files, and ask them about a request
    #[command(subcommand)]
    Policy(policy::Command),
    /// Pull, load, list and remove the local runtime's images
    #[command(subcommand)]
    Image(image::Command),
    #[command(flatten)]
    Maintenance(maintenance::Command),
    /// Run the parts that only Kubernetes has
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Write a configuration with every key explained
    InitConfig {
        /// Absent: print it
        file: Option<PathBuf>,
    },
    /// Name whatever this node lacks or has in the way, and its cure
    Doctor(setup::Doctor),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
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
        Command::Serve { config, take_over } => (serve(config, take_over).map(|()| 0), 1),
        Command::Reload { config } => {
            (block_on("warn", upgrade::reload(config.as_deref())).map(|()| 0), 1)
        }
        Command::Run(options) => (block_on("warn", run::run(*options)), run::OWN_FAILURE),
        Command::Cluster(command) => (cluster::execute(command).map(|()| 0), 1),
        Command::Maintenance(command) => {
            (block_on("warn", maintenance::execute(command)).map(|()| 0), 1)
        }
        Command::Policy(command) => (policy::execute(command), 1),
        Command::Image(command) => (block_on("warn", image::execute(command)).map(|()| 0), 1),
        Command::Client(command @ client::Command::Exec(_)) => {
            (block_on("warn", client::execute(command)), run::OWN_FAILURE)
        }
        Command::Client(command) => (block_on("warn", client::execute(command)), 1),
        Command::InitConfig { file } => (setup::init_config(file.as_deref()).map(|()| 0), 1),
        Command::Doctor(options) => (block_on("off", setup::doctor(options)), 1),
        Command::Completions { shell } => (completions(shell), 1),
        Command::Janitor { dir } => (block_on("off", run::janitor(dir)).map(|()| 0), 1),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        // Whoever closed our output, as `head` does, has what they wanted.
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            eprintln!("sandgate: {error:#}");
        }
        failure
    }))
}

fn serve(path: Option<PathBuf>, take_over: bool) -> anyhow::Result<()> {
    let config = config::Config::load(path.as_deref())?;
    privileges::shed(&config)?;
    launch::daemon(config, async |config, metrics| {
        serve::serve(config, metrics, path, take_over).await
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<u8> {
    // Not straight to stdout, since the generator panics if that is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandgate", &mut script);
    io::stdout().write_all(&script)?;
    Ok(0)
}
