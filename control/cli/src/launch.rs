//! Setting up the log and the async runtime, and running a command in them.

use std::io::{self, IsTerminal};

use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Subscriber;
use tracing_subscriber::{
    EnvFilter, Layer, layer::SubscriberExt, registry::LookupSpan, util::SubscriberInitExt,
};

use crate::{
    config::Config,
    node::memory,
    otel::{Exporter, TracingLayer},
};

/// `SANDGATE_LOG` outranks `log_level`.
pub(crate) fn block_on<T>(
    log_level: &str,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    init_log(log_level, None);
    run(work)
}

/// Runs a server or one of the cluster's roles, with its metrics and its OTLP export.
pub(crate) fn daemon(
    mut config: Config,
    work: impl AsyncFnOnce(Config, Registry) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut exporter = Exporter::new(&config.otel);
    config.flows.export = exporter.flows();
    config.sandboxes.audit.export = exporter.audit();
    init_log("info", exporter.traces());
    let mut metrics = Registry::with_prefix("sandgate");
    exporter.register(&mut metrics);
    config.ignored_keys().inspect(|warning| tracing::warn!("{warning}"));
    run(async {
        let exporting = exporter.start(&config.egress)?;
        let outcome = work(config, metrics).await;
        exporting.close().await;
        outcome
    })
}

/// Cancelled by SIGINT or SIGTERM.
pub(crate) fn until_signalled() -> io::Result<CancellationToken> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let shutdown = CancellationToken::new();
    let guard = shutdown.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => drop(guard),
            _ = terminate.recv() => drop(guard),
        }
    });
    Ok(shutdown)
}

fn init_log(log_level: &str, traces: Option<TracingLayer>) {
    // These libraries log whatever a client or sandbox makes them, bodies included, without limit.
    let level = std::env::var("SANDGATE_LOG").unwrap_or_else(|_| log_level.to_owned());
    let filter = EnvFilter::new(format!("pingora=off,hickory=off,russh=off,aya=error,{level}"));
    let Some(traces) = traces else {
        return tracing_subscriber::registry().with(text_log()).with(filter).init();
    };
    let text_level = filter.max_level_hint().and_then(|level| level.to_string().parse().ok());
    tracing_subscriber::registry().with(traces).with(text_log().with_filter(filter)).init();
    // The exported spans are at the debug level. That must not wake the debug logging of libraries
    // that use `log`, as pingora does for each request.
    log::set_max_level(text_level.unwrap_or(log::LevelFilter::Trace));
}

fn text_log<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        // A log that cannot be written must not take the daemon with it.
        .log_internal_errors(false)
}

fn run<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .on_thread_park(memory::on_park)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
