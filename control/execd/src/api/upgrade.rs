//! Handing a connection over to another protocol.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::ApiError;

pub(crate) struct Upgrade {
    protocol: &'static str,
    pending: OnUpgrade,
}

impl Upgrade {
    pub(crate) fn to(protocol: &'static str, request: &mut Request) -> Result<Self, ApiError> {
        let asked = request.headers().get(UPGRADE);
        let asked = asked.is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(protocol.as_bytes()));
        match request.extensions_mut().remove() {
            Some(pending) if asked => Ok(Self { protocol, pending }),
            _ => Err(ApiError::invalid(format!("this route needs the header Upgrade: {protocol}"))),
        }
    }

    /// `speak` gets the bare socket, and what the client has sent ahead of the reply.
    pub(crate) fn accept<F: Future<Output = ()> + Send>(
        self,
        speak: impl FnOnce(TcpStream, Vec<u8>) -> F + Send + 'static,
    ) -> Response {
        let Self { protocol, pending } = self;
        tokio::spawn(async move {
            // Copying the early bytes lets go of the server's buffer.
            let parts = pending.await.ok().and_then(|io| io.downcast::<TokioIo<TcpStream>>().ok());
            let parts = parts.map(|parts| (parts.io.into_inner(), parts.read_buf.to_vec()));
            if let Some((socket, early)) = parts {
                speak(socket, early).await;
            }
        });
        (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, protocol)])
            .into_response()
    }
}
