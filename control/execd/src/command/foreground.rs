//! A command whose output streams to the client that started it.
//!
//! The pipes are read only as fast as the client reads, so a slow client blocks the command
//! instead of filling execd's memory.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::execution::Execution;
use super::frame::{Event, Frames};
use super::history::History;
use super::launch::Launch;
use super::lines::Lines;
use crate::api::{ApiError, Context};
use crate::process::{Pipe, Reaper};

/// Clients give up on a stream that has been silent for 30 seconds.
const PING_PERIOD: Duration = Duration::from_secs(3);
/// A short line's frame is many times its size, so output is framed this many bytes at a time.
const BATCH: usize = 8 << 10;

pub(super) fn start(launch: Launch, reaper: &Reaper, history: History) -> Result<Body, ApiError> {
    let (stdout, stdout_writer) = Pipe::new().cannot("make a pipe")?;
    let (stderr, stderr_writer) = Pipe::new().cannot("make a pipe")?;
    let running = launch.spawn(reaper, [stdout_writer, stderr_writer], None)?;
    history.insert(&running.execution);

    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(relay(
        Arc::clone(&running.execution),
        Output::new(stdout, |text| Event::Stdout { text }),
        Output::new(stderr, |text| Event::Stderr { text }),
        Client { sender, frames: Frames::default() },
    ));
    // A task of its own, so that the timeout holds while the relay waits for the client.
    tokio::spawn(async move {
        let execution = Arc::clone(&running.execution);
        history.finish(execution, running.wait().await);
    });
    let frames = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    Ok(Body::from_stream(frames.map(Ok::<_, Infallible>)))
}

async fn relay(execution: Arc<Execution>, mut stdout: Output, mut stderr: Output, client: Client) {
    if stream_to_end(&execution, &mut stdout, &mut stderr, client).await.is_err() {
        let _ = execution.interrupt();
    }
    drop(execution);
    tokio::join!(stdout.pipe.discard(), stderr.pipe.discard());
}

async fn stream_to_end(
    execution: &Execution,
    stdout: &mut Output,
    stderr: &mut Output,
    mut client: Client,
) -> Result<(), Disconnected> {
    client.frames.push(Event::Init { text: execution.id() });
    let mut ping = interval_at(Instant::now() + PING_PERIOD, PING_PERIOD);
    ping.set_missed_tick_behavior(MissedTickBehavior::Delay);

    let outcome = loop {
        client.flush().await?;
        tokio::select! {
            outcome = execution.finished() => break outcome,
            Some(chunk) = stdout.pipe.read() => stdout.send(&chunk, &mut client).await?,
            Some(chunk) = stderr.pipe.read() => stderr.send(&chunk, &mut client).await?,
            _ = ping.tick() => client.frames.push(Event::Ping { text: "pong" }),
            () = client.sender.closed() => return Err(Disconnected),
        }
    };

    stdout.send_rest(&mut client).await?;
    stderr.send_rest(&mut client).await?;
    client.frames.push(Event::ending(outcome));
    client.flush().await
}

/// One of the command's two streams.
struct Output {
    pipe: Pipe,
    lines: Lines,
    event: fn(&str) -> Event<'_>,
}

impl Output {
    fn new(pipe: Pipe, event: fn(&str) -> Event<'_>) -> Self {
        Self { pipe, lines: Lines::default(), event }
    }

    async fn send(&mut self, chunk: &[u8], client: &mut Client) -> Result<(), Disconnected> {
        for batch in chunk.chunks(BATCH) {
            self.lines.feed(batch, |line| client.frames.push((self.event)(line)));
            client.flush().await?;
        }
        Ok(())
    }

    async fn send_rest(&mut self, client: &mut Client) -> Result<(), Disconnected> {
        let rest = self.pipe.take_buffered();
        self.send(&rest, client).await?;
        self.lines.finish(|line| client.frames.push((self.event)(line)));
        Ok(())
    }
}

struct Client {
    sender: mpsc::Sender<Bytes>,
    frames: Frames,
}

impl Client {
    async fn flush(&mut self) -> Result<(), Disconnected> {
        let frames = self.frames.take();
        if frames.is_empty() {
            return Ok(());
        }
        self.sender.send(frames).await.map_err(|_| Disconnected)
    }
}

struct Disconnected;
