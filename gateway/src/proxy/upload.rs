//! Streams a request's body to the service, and keeps a small one in case it must be sent again.

use std::task::{Context, Poll};

use bytes::BytesMut;

use super::downstream::Failure;
use super::responder::Responder;
use crate::protocol::Chunk;
use crate::upstream::Session;

const MAX_REPLAY_SIZE: usize = 64 * 1024;

pub(super) struct Upload {
    pub(super) state: UploadState,
    /// All that has been read of the body, for as long as the request may be retried.
    pub(super) replay: Option<BytesMut>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum UploadState {
    AwaitingClient,
    AwaitingService,
    /// The whole request is queued.
    Flushing,
    Done,
    /// The service takes no more. That is not an error, since it may have responded already.
    Abandoned,
}

impl Upload {
    pub(super) fn new(has_body: bool, may_retry: bool) -> Self {
        let state = if has_body { UploadState::AwaitingClient } else { UploadState::Flushing };
        Self { state, replay: may_retry.then(BytesMut::new) }
    }

    /// Moves as much as both sides allow. The task is woken when there may be more to move.
    pub(super) fn advance(
        &mut self,
        responder: &mut Responder<'_>,
        upstream: &mut Session,
        cx: &mut Context<'_>,
    ) -> Result<(), Failure> {
        use UploadState::{Abandoned, AwaitingClient, AwaitingService, Done, Flushing};

        while matches!(self.state, AwaitingClient | AwaitingService) {
            self.state = match upstream.poll_ready(cx) {
                Poll::Ready(Ok(())) => AwaitingClient,
                Poll::Ready(Err(_)) => Abandoned,
                Poll::Pending => AwaitingService,
            };
            if self.state != AwaitingClient {
                return Ok(());
            }
            let Poll::Ready(data) = responder.downstream.poll_body(cx)? else { break };
            responder.reset_stall_timer();
            if data.is_none() {
                self.state = Flushing;
            }
            let chunk = Chunk::new(data.unwrap_or_default(), self.state == Flushing);
            self.replay.take_if(|replay| replay.len() + chunk.data().len() > MAX_REPLAY_SIZE);
            if let Some(replay) = &mut self.replay {
                replay.extend_from_slice(chunk.data());
            }
            if upstream.send_body(chunk).is_err() {
                self.state = Abandoned;
            }
        }
        if matches!(self.state, AwaitingClient | Flushing) {
            match upstream.poll_flush(cx) {
                Poll::Ready(Ok(())) if self.state == Flushing => self.state = Done,
                Poll::Ready(Err(_)) => self.state = Abandoned,
                _ => {}
            }
        }
        Ok(())
    }
}
