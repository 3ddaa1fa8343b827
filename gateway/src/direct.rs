//! The short way through pingora, for the commonest request: one with no body and no upgrade.
//!
//! Its proxy loop joins two halves by channels, so that bodies can flow both ways at once, and its
//! pool starts a task for each idle connection. With nothing to upload, one loop over the same two
//! HTTP sessions does the work for much less.

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderValue, Version};
use pingora_core::protocols::http::authority::validate_request_authority;
use pingora_core::protocols::http::v1::client::HttpSession as Service;
use pingora_core::{Error, Result};
use pingora_proxy::Session;

use crate::admitted::Admitted;
use crate::detour::while_connected;
use crate::headers;
use crate::proxy::{ATTEMPTS, Exchange, Proxy, bug, is_final, may_repeat};

/// Any header that concerns the connection is left to pingora's own rules, but for the usual two.
pub(crate) fn suits(session: &mut Session) -> bool {
    let request = session.req_header();
    let is_usual = |value: &HeaderValue| {
        [&b"keep-alive"[..], b"close"].iter().any(|it| value.as_bytes().eq_ignore_ascii_case(it))
    };
    let is_plain = request.headers.iter().all(|(name, value)| match name.as_str() {
        "connection" => is_usual(value),
        "expect" | "http2-settings" | "keep-alive" | "te" | "trailer" | "transfer-encoding"
        | "upgrade" => false,
        name => !name.starts_with("proxy-"),
    });
    is_plain
        && request.version == Version::HTTP_11
        && request.headers.contains_key(HOST)
        && session.is_body_empty()
}

impl Proxy {
    /// Carries an admitted request that [`suits`], and its reply.
    pub(crate) async fn carry(&self, session: &mut Session, exchange: &mut Exchange) -> Result<()> {
        let mut service = self.ask(session, exchange.admitted()?).await?;
        loop {
            let head = service.resp_header().ok_or_else(|| bug("no reply was read"))?;
            let mut head = Box::new(head.clone());
            let is_final = is_final(head.status);
            let has_framing =
                [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|it| head.headers.contains_key(it));
            // A body that ends with the service's connection need not end the client's.
            if is_final && !has_framing && !service.is_body_done() {
                head.insert_header(TRANSFER_ENCODING, "chunked")?;
            }
            self.review(session, &mut head, exchange)?;
            session
                .downstream_session
                .write_response_header(head)
                .await
                .map_err(Error::into_down)?;
            if is_final {
                break;
            }
            while_connected(session, service.read_response()).await?.map_err(Error::into_up)?;
        }
        while !service.is_body_done() {
            let piece = while_connected(session, service.read_body_bytes()).await?;
            if let Some(piece) = piece.map_err(Error::into_up)?.filter(|piece| !piece.is_empty()) {
                let written = session.downstream_session.write_response_body(piece, false);
                written.await.map_err(Error::into_down)?;
            }
        }
        session.finish_body().await.map_err(Error::into_down)?;

        service.respect_keepalive();
        if let Some(stream) = service.reuse().await {
            let admitted = exchange.admitted()?;
            self.spares.put(admitted.ready()?.key(admitted.port), stream);
        }
        Ok(())
    }

    /// Sends the request, and returns once the first head of its reply is read.
    async fn ask(&self, session: &mut Session, admitted: &Admitted) -> Result<Service> {
        let (upstream, mut attempts) = (admitted.ready()?, 0);
        loop {
            attempts += 1;
            let spare =
                (attempts < ATTEMPTS).then(|| self.spares.take(upstream.key(admitted.port)));
            let (stream, was_pooled) = match spare.flatten() {
                Some(stream) => (stream, true),
                None => (Box::pin(upstream.stream(admitted.port)).await?, false),
            };
            let mut request = Box::new(session.req_header().clone());
            request.remove_header(&CONNECTION);
            headers::introduce(&mut request, admitted)?;
            validate_request_authority(&request).map_err(Error::into_in)?;

            let mut service = Service::new(stream);
            let answered = while_connected(session, async {
                service.write_request_header(request).await?;
                service.read_response().await
            });
            let Err(error) = answered.await? else { return Ok(service) };
            let error = error.into_up();
            if !(was_pooled && may_repeat(session, admitted, &error)) {
                return Err(error);
            }
        }
    }
}
