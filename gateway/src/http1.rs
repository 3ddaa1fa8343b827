//! A client's HTTP/1 connection: one request after another.
//!
//! Pingora's proxy loop sets aside room for all that it can do, caching included, for each request.
//! So a connection enters it only with the first request that the short way does not suit. Until
//! then we call the same phases ourselves, on the same session.

use std::pin::pin;
use std::sync::Arc;

use bytes::BytesMut;
use pingora_core::apps::HttpServerApp;
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::{ReusableHttpStream, ServerSession};
use pingora_proxy::{HttpProxy, ProxyHttp, Session};
use tokio::io::AsyncReadExt;
use tokio::sync::watch;

use crate::direct;
use crate::proxy::Proxy;

/// Room for a browser's usual head.
const FIRST_READ: usize = 4096;

pub(crate) async fn serve(
    proxy: &Proxy,
    pingora: &Arc<HttpProxy<Proxy>>,
    client: Stream,
    stopping: &watch::Receiver<bool>,
) {
    if let Some((client, start)) = Box::pin(while_short(proxy, client, stopping)).await {
        in_full(pingora, client, start, stopping).await;
    }
}

/// Returns the connection, if it is still open, and what has been read of its next request.
async fn while_short(
    proxy: &Proxy,
    mut client: Stream,
    stopping: &watch::Receiver<bool>,
) -> Option<(Stream, BytesMut)> {
    // One wait for the whole connection, since starting one takes a lock that all share.
    let mut watching = stopping.clone();
    let mut stopped = pin!(async { drop(watching.wait_for(|is_stopping| *is_stopping).await) });
    let mut start = BytesMut::with_capacity(FIRST_READ);
    loop {
        start.clear();
        tokio::select! {
            biased;
            count = client.read_buf(&mut start) => count.ok().filter(|count| *count > 0)?,
            () = &mut stopped => return None,
        };
        // With a whole head in hand the parser reads no more, so `start` can be parsed again.
        if !(start.starts_with(b"GET ") && start.ends_with(b"\r\n\r\n")) {
            return Some((client, start));
        }
        let mut session = Session::new_h1(client);
        session.set_pipelined_prefix(start.clone());
        if !(matches!(session.read_request().await, Ok(true)) && direct::suits(&mut session)) {
            let ServerSession::H1(session) = *session.downstream_session else { return None };
            return Some((session.into_inner(), start));
        }
        if *stopping.borrow() {
            session.set_keepalive(None);
        }
        client = match answer(proxy, session).await?.into_parts() {
            (client, Some(pipelined)) => return Some((client, pipelined)),
            (client, None) => client,
        };
    }
}

/// A request that suits the short way is answered in the first phase.
async fn answer(proxy: &Proxy, mut session: Session) -> Option<ReusableHttpStream> {
    let mut exchange = proxy.new_ctx();
    let outcome = proxy.handle(&mut session, &mut exchange).await;
    if let Err(error) = &outcome {
        proxy.fail_to_proxy(&mut session, error, &mut exchange).await;
    }
    proxy.conclude(&session, &mut exchange);
    outcome.ok().filter(|is_answered| *is_answered)?;
    session.downstream_session.finish().await.ok()?
}

async fn in_full(
    pingora: &Arc<HttpProxy<Proxy>>,
    client: Stream,
    start: BytesMut,
    stopping: &watch::Receiver<bool>,
) {
    let mut reused = {
        let mut session = ServerSession::new_http1(client);
        session.set_pipelined_prefix(start);
        // To pingora, zero is no limit. The `Client` keeps the time.
        session.set_keepalive(Some(0));
        pingora.process_new_http(session, stopping)
    }
    .await;
    while let Some((client, settings)) = reused.map(|reused| reused.consume()) {
        reused = {
            let mut session = ServerSession::new_http1(client);
            if let Some(settings) = settings {
                settings.apply_to_session(&mut session);
            }
            pingora.process_new_http(session, stopping)
        }
        .await;
    }
}
