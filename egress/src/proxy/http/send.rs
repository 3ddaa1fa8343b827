//! Step 3: writes an authorised request upstream, and waits for the head of the response.

use std::error::Error;

use h2::Reason;
use http::{Method, Request, Response, header};
use hyper::body::{Body as _, Incoming};
use tracing::debug;

use super::{
    authorise::{Authorised, authorise_new_connection},
    head::{to_http1, to_http2},
    upstreams::Upstreams,
};
use crate::{
    body::{self, Body, BodyError},
    error::root_cause,
    proxy::flow::ProxyFlow,
    proxy::recorder::{FlowError, FlowRecorder},
};

/// A server may close an idle connection just as it is reused. The request is then retried on a new
/// one, if none of it was written or it is a GET or HEAD with no body.
pub(super) async fn send(
    mut request: Request<Body>,
    flow: &ProxyFlow<'_>,
    upstreams: &Upstreams,
    authorised: Authorised,
) -> Result<Response<Body>, FlowError> {
    let Authorised { mut upstream, mut is_reused, recorder } = authorised;
    let response = loop {
        let is_safe = matches!(*request.method(), Method::GET | Method::HEAD)
            && request.body().is_end_stream();
        let retry_copy = (is_reused && is_safe).then(|| copy_head(&request));
        let is_http2 = upstream.is_http2();
        let converted = if is_http2 { to_http2(&mut request) } else { to_http1(&mut request) };
        converted.map_err(|error| recorder.failed(error))?;
        // The last check before a secret leaves. A later revocation aborts this socket.
        if recorder.request.as_ref().is_some_and(|request| !request.mark_sent(&upstream.socket)) {
            return Err(FlowError::Denied("a change of the policy or the vault".into()));
        }
        debug!(upstream = %upstream.address, is_reused, is_http2, "sending");
        request = match upstream.send(request).await {
            Ok(response) => break stream_body(response, is_http2),
            Err(mut failure) => match failure.take_message().filter(|_| is_reused).or(retry_copy) {
                Some(retry) => retry,
                None => return Err(classify_failure(&recorder, failure.into_error())),
            },
        };
        upstream =
            Box::pin(authorise_new_connection(flow, upstreams, &upstream.key)).await?.upstream;
        is_reused = false;
    };
    upstreams.checkin(upstream);
    Ok(response)
}

fn stream_body(response: Response<Incoming>, is_http2: bool) -> Response<Body> {
    let is_framed = is_http2
        || response.body().size_hint().exact().is_some()
        || response.headers().contains_key(header::TRANSFER_ENCODING);
    response.map(if is_framed { body::streamed } else { body::until_closed })
}

fn classify_failure(recorder: &FlowRecorder, error: hyper::Error) -> FlowError {
    let cause = error.source();
    // A server that shuts down an HTTP/2 connection says which requests it never began. The client
    // is told the same, and can safely send them again.
    let is_unprocessed =
        cause.and_then(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|error| {
            error.is_remote()
                && (error.reason() == Some(Reason::REFUSED_STREAM)
                    || error.is_go_away() && error.reason() == Some(Reason::NO_ERROR))
        });
    if is_unprocessed {
        return FlowError::Unprocessed(Reason::REFUSED_STREAM.into());
    }
    match cause.and_then(|cause| cause.downcast_ref::<BodyError>()) {
        Some(BodyError::Denied(rule)) => FlowError::Denied(rule.clone()),
        Some(cause) => recorder.failed(format_args!("the upload broke off: {}", root_cause(cause))),
        None => recorder.failed(format_args!("the origin did not answer: {}", root_cause(&error))),
    }
}

fn copy_head(request: &Request<Body>) -> Request<Body> {
    let mut copy = Request::new(Body::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    copy
}
