//! A command that outlives its request and writes to a log.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;

use super::execution::Running;
use super::history::History;
use super::launch::Launch;
use super::log::Log;
use crate::api::{ApiError, Context};
use crate::events::{self, Event, Frames};
use crate::process::{Pipe, Reaper};

pub(super) fn start(
    launch: Launch,
    reaper: &Reaper,
    history: History,
) -> Result<Response, ApiError> {
    // One pipe for both streams keeps them in the order in which they were written.
    let (pipe, stdout) = Pipe::new().cannot("make a pipe")?;
    let stderr = stdout.try_clone().cannot("make a pipe")?;
    let log = Arc::new(Log::default());
    let running = launch.spawn(reaper, [stdout, stderr], Some(Arc::clone(&log)))?;
    history.insert(&running.execution);

    let mut frames = Frames::default();
    frames.push(Event::Init { text: running.execution.id() });
    frames.push(Event::complete(Duration::ZERO));
    tokio::spawn(record(running, pipe, log, history));
    Ok(events::reply(frames.take().into()))
}

async fn record(running: Running, mut pipe: Pipe, log: Arc<Log>, history: History) {
    let execution = Arc::clone(&running.execution);
    let mut exit = pin!(running.wait());
    let outcome = loop {
        tokio::select! {
            outcome = &mut exit => break outcome,
            Some(chunk) = pipe.read() => log.append(&chunk),
        }
    };
    // In this order, a client that sees the command finished finds all of its output.
    log.append(&pipe.take_buffered());
    history.finish(execution, outcome);

    // What the command left running goes on logging for as long as the history keeps the log.
    let remembered = Arc::downgrade(&log);
    drop(log);
    while let Some(chunk) = pipe.read().await {
        if let Some(log) = remembered.upgrade() {
            log.append(&chunk);
        }
    }
    if let Some(log) = remembered.upgrade() {
        log.close();
    }
}
