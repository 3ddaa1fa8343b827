//! Replies that stream events, for commands, code and metrics.

mod frame;

use std::convert::Infallible;
use std::task::Poll;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

pub(crate) use self::frame::{Event, Failure, Frames, timestamp};

/// Clients give up on a stream that has been silent for 30 seconds.
const PING_INTERVAL: Duration = Duration::from_secs(3);

/// A reply that starts with `id`, pings by itself, and ends when the [`Client`] is dropped.
pub(crate) fn open(id: &str) -> (Client, Response) {
    let (sender, mut receiver) = mpsc::channel(1);
    let mut frames = Frames::default();
    frames.push(Event::Init { text: id });
    let _ = sender.try_send(frames.take());

    let mut ping = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
    ping.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let body = stream::poll_fn(move |cx| match receiver.poll_recv(cx) {
        Poll::Pending => ping.poll_tick(cx).map(|_| {
            frames.push(Event::Ping { text: "pong" });
            Some(frames.take())
        }),
        ready => ready,
    });
    let body = Body::from_stream(body.map(Ok::<_, Infallible>));
    (Client { sender, frames: Frames::default() }, reply(body))
}

pub(crate) fn reply(frames: Body) -> Response {
    ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], frames).into_response()
}

pub(crate) struct Client {
    sender: mpsc::Sender<Bytes>,
    frames: Frames,
}

impl Client {
    pub(crate) fn push(&mut self, event: Event<'_>) {
        self.frames.push(event);
    }

    /// Waits until the client has room for what was pushed. Cancel safe.
    pub(crate) async fn flush(&mut self) -> Result<(), Disconnected> {
        if self.frames.is_empty() {
            return Ok(());
        }
        let room = self.sender.reserve().await;
        let frames = self.frames.take();
        room.map(|room| room.send(frames)).map_err(|_| Disconnected)
    }

    pub(crate) async fn gone(&self) {
        self.sender.closed().await;
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.sender.is_closed()
    }
}

pub(crate) struct Disconnected;
