//! Step 4: masks secrets in a response's headers, body and trailers, and in WebSocket frames.

use std::{io, sync::Arc};

use bytes::BytesMut;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{body::Body as _, ext::ReasonPhrase};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::filtered::{Patterns, filtered, mask_values};
use crate::{
    body::{self, Body, BodyError},
    proxy::recorder::FlowRecorder,
    sandbox::Sandbox,
    scrub::{Filter, Framing},
};

#[derive(Debug, thiserror::Error)]
#[error("the reply is in an encoding that cannot be scrubbed of secrets")]
pub(super) struct UnknownEncoding;

/// Edits a request's headers so that the response comes in an encoding that can be scrubbed.
pub(super) fn request_readable_encoding(request: &mut HeaderMap) {
    let accepts_gzip = request
        .get(header::ACCEPT_ENCODING)
        .and_then(|value| value.to_str().ok())
        .is_some_and(|list| list.contains("gzip"));
    // A range of a compressed body cannot be decoded.
    let offer =
        if accepts_gzip && !request.contains_key(header::RANGE) { "gzip" } else { "identity" };
    request.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(offer));
    request.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    if let Some(value) = request.get_mut("grpc-accept-encoding") {
        *value = HeaderValue::from_static("identity");
    }
}

/// Fails if the body's encoding could hide a secret from the scrubber.
pub(super) fn scrub(
    response: &mut Response<Body>,
    sandbox: &Arc<Sandbox>,
    recorder: &Arc<FlowRecorder>,
) -> Result<(), UnknownEncoding> {
    response.extensions_mut().remove::<ReasonPhrase>();
    let masks = sandbox.masks();
    let is_partial = response.status() == StatusCode::PARTIAL_CONTENT;
    let has_body = !response.body().is_end_stream();
    let headers = response.headers_mut();
    mask_values(headers, &masks);
    if !has_body {
        return Ok(());
    }
    let only = |name, plain: &str| {
        let mut codings = headers
            .get_all(name)
            .iter()
            .filter(|value| !value.as_bytes().eq_ignore_ascii_case(plain.as_bytes()));
        (
            codings.next().map(|value| value.as_bytes().to_ascii_lowercase()),
            codings.next().is_none(),
        )
    };
    let kind = body::content_type(headers);
    let framing = match (
        only(header::CONTENT_ENCODING, "identity"),
        only(header::TRANSFER_ENCODING, "chunked"),
    ) {
        ((None, _), (None, _))
            if kind.starts_with("application/grpc") && !kind.contains("-text") =>
        {
            Framing::Grpc
        }
        ((None, _), (None, _)) => Framing::Plain,
        ((Some(coding), true), (None, _))
            if !is_partial && matches!(&coding[..], b"gzip" | b"x-gzip" | b"deflate") =>
        {
            // The body is passed on decoded, so the headers that describe its encoded bytes are
            // removed.
            let stale: Vec<_> = headers
                .keys()
                .filter(|name| is_about_encoded_bytes(name.as_str()))
                .cloned()
                .collect();
            for name in stale {
                headers.remove(name);
            }
            Framing::Compressed
        }
        _ => return Err(UnknownEncoding),
    };
    let plain = std::mem::take(response.body_mut());
    let recorder = recorder.clone();
    let masked = filtered(plain, Patterns::Masks(sandbox.clone()), framing);
    let note_cut = move |error| {
        if let BodyError::Unreadable(cause) = &error {
            recorder.failed(format_args!("a reply was cut: {cause}"));
        }
        error
    };
    *response.body_mut() = masked.map_err(note_cut).boxed();
    Ok(())
}

fn is_about_encoded_bytes(header: &str) -> bool {
    matches!(
        header,
        "content-encoding" | "content-length" | "content-md5" | "content-digest" | "x-goog-hash"
    ) || header.starts_with("x-amz-checksum-")
}

/// Relays a WebSocket, and masks secrets in the frames from the upstream.
pub(super) async fn relay_websocket(
    client: impl AsyncRead + AsyncWrite,
    upstream: impl AsyncRead + AsyncWrite,
    sandbox: &Sandbox,
) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_upstream, mut to_upstream) = tokio::io::split(upstream);
    let up = async {
        tokio::io::copy(&mut from_client, &mut to_upstream).await?;
        to_upstream.shutdown().await
    };
    let down = async {
        let mut filter = Filter::new(sandbox.masks(), Framing::WebSocket);
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(8 << 10);
            if from_upstream.read_buf(&mut buffer).await? == 0 {
                return to_client.shutdown().await;
            }
            filter.follow(sandbox.masks());
            filter.push(buffer.split().freeze());
            while let Some(piece) = filter.pull().map_err(io::Error::other)? {
                to_client.write_all(&piece).await?;
            }
            to_client.flush().await?;
        }
    };
    tokio::try_join!(up, down).map(drop)
}
