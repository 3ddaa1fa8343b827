//! Putting secrets into a request: first the swaps, then the headers, and last a signature.

use bytes::Bytes;
use data_encoding::BASE64;
use http::{HeaderMap, HeaderValue, Request, Uri, header, header::InvalidHeaderValue};
use hyper::body::Body as _;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sandgate_policies::Place;
use zeroize::Zeroizing;

use super::{Binding, Form, Recipient, Secret, Substitution, Unavailable, sigv4, upload};
use crate::{
    scrub::Replacer,
    web::body::{self, Body},
};

/// A body up to this size is read whole, so that its new length can be given.
const MAX_BUFFERED_BODY: usize = 1 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Debug, thiserror::Error)]
pub(crate) enum InjectError {
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error("secret {0:?} cannot be added: {1}")]
    Unfit(String, String),
}

#[derive(Clone, Copy)]
pub(super) enum Escape {
    None,
    Url,
    Json,
}

/// If this fails, the request must not be sent: it may still hold a stand-in.
pub(crate) async fn inject(
    request: &mut Request<Body>,
    bindings: &[&Binding],
    recipient: &Recipient,
) -> Result<(), InjectError> {
    let outside = &recipient.outside;
    let mut swaps = Vec::new();
    for substitution in bindings.iter().flat_map(|binding| &binding.substitutions) {
        swaps.push((substitution, substitution.credential.value(outside).await?.secret.clone()));
    }
    if let Some((first, _)) = swaps.first() {
        swap(request, &swaps, recipient)
            .await
            .map_err(|cause| InjectError::Unfit(first.credential.name().to_owned(), cause))?;
    }
    for binding in bindings {
        for rule in &binding.headers {
            let value = rule.credential.value(outside).await?;
            let value = render(rule.form, &value.secret)
                .map_err(|error| InjectError::Unfit(binding.name.clone(), error.to_string()))?;
            request.headers_mut().insert(&rule.name, value);
        }
        if let Some((signer, key)) = &binding.signer {
            let key = key.value(outside).await?;
            sigv4::sign_request(request, signer, &key)
                .await
                .map_err(|cause| InjectError::Unfit(binding.name.clone(), cause))?;
        }
    }
    Ok(())
}

/// Wiped when dropped, and kept out of logs and of HTTP/2's compression table.
pub(super) fn header_value(parts: &[&[u8]]) -> Result<HeaderValue, InvalidHeaderValue> {
    let mut value =
        HeaderValue::from_maybe_shared(Bytes::from_owner(Zeroizing::new(parts.concat())))?;
    value.set_sensitive(true);
    Ok(value)
}

fn render(form: Form, secret: &Secret) -> Result<HeaderValue, InvalidHeaderValue> {
    let text = secret.expose().as_bytes();
    match form {
        Form::Verbatim => header_value(&[text]),
        Form::Bearer => header_value(&[b"Bearer ", text]),
        // Base64 has no colon, so this cannot mistake one form for the other.
        Form::Basic if text.contains(&b':') => basic(text),
        Form::Basic => header_value(&[b"Basic ", text]),
    }
}

fn basic(pair: &[u8]) -> Result<HeaderValue, InvalidHeaderValue> {
    header_value(&[b"Basic ", Zeroizing::new(BASE64.encode(pair)).as_bytes()])
}

/// Swaps each placeholder for its value.
pub(super) fn replacer(values: &[(String, Secret)], escape: Escape) -> Replacer {
    // A client may have escaped the placeholder, or not.
    Replacer::swapping(values.iter().flat_map(|(placeholder, secret)| {
        [Escape::None, escape]
            .map(|spelling| (spelling.apply(placeholder).to_vec(), escape.apply(secret.expose())))
    }))
}

async fn swap(
    request: &mut Request<Body>,
    swaps: &[(&Substitution, Secret)],
    recipient: &Recipient,
) -> Result<(), String> {
    let values_in = |place| {
        let here = swaps.iter().filter(|(swap, _)| swap.places.contains(&place));
        let values: Vec<_> =
            here.map(|(swap, secret)| (swap.placeholder.clone(), secret.clone())).collect();
        (!values.is_empty()).then_some(values)
    };
    let replacer_for = |place, escape| Some(replacer(&values_in(place)?, escape));
    if let Some(replacer) = replacer_for(Place::Header, Escape::None) {
        swap_headers(request.headers_mut(), &replacer).map_err(|error| error.to_string())?;
    }

    let in_target = |place, text: &str| {
        replacer_for(place, Escape::Url)?.replace(text.as_bytes()).map(Zeroizing::new)
    };
    let (path, query) = (request.uri().path(), request.uri().query());
    let (new_path, new_query) =
        (in_target(Place::Path, path), query.and_then(|query| in_target(Place::Query, query)));
    if new_path.is_some() || new_query.is_some() {
        let mut parts = vec![new_path.as_ref().map_or(path.as_bytes(), |new| new)];
        if let Some(query) = query {
            parts.extend([&b"?"[..], new_query.as_ref().map_or(query.as_bytes(), |new| new)]);
        }
        let target = Uri::from_maybe_shared(Bytes::from_owner(Zeroizing::new(parts.concat())));
        *request.uri_mut() = target.map_err(|error| error.to_string())?;
    }

    let kind = body::content_type(request.headers());
    let escape = match kind.as_str() {
        "application/x-www-form-urlencoded" => Escape::Url,
        _ if kind.ends_with("json") => Escape::Json,
        _ => Escape::None,
    };
    // A swap would break the lengths inside these.
    let is_opaque = request.headers().contains_key(header::CONTENT_ENCODING)
        || kind.starts_with("application/grpc");
    let Some(values) =
        values_in(Place::Body).filter(|_| !is_opaque && !request.body().is_end_stream())
    else {
        return Ok(());
    };
    if buffered_length(request).is_some() {
        return swap_whole_body(request, &replacer(&values, escape)).await;
    }
    request.headers_mut().remove(header::CONTENT_LENGTH);
    let body = std::mem::take(request.body_mut());
    *request.body_mut() = upload::swapping(body, recipient.clone(), values, escape);
    Ok(())
}

fn swap_headers(headers: &mut HeaderMap, replacer: &Replacer) -> Result<(), InvalidHeaderValue> {
    for (_, value) in headers
        .iter_mut()
        .filter(|(name, _)| sandgate_policies::is_injectable_header(name.as_str()))
    {
        let credentials = value
            .as_bytes()
            .strip_prefix(b"Basic ")
            .and_then(|encoded| BASE64.decode(encoded).ok());
        if let Some(swapped) = replacer.replace(value.as_bytes()).map(Zeroizing::new) {
            *value = header_value(&[&swapped])?;
        } else if let Some(swapped) =
            credentials.and_then(|pair| replacer.replace(&pair)).map(Zeroizing::new)
        {
            *value = basic(&swapped)?;
        }
    }
    Ok(())
}

/// The body's length, if it is known and short enough to be read whole.
pub(crate) fn buffered_length(request: &Request<Body>) -> Option<usize> {
    let length = request.body().size_hint().exact()?;
    usize::try_from(length).ok().filter(|length| *length <= MAX_BUFFERED_BODY)
}

async fn swap_whole_body(request: &mut Request<Body>, replacer: &Replacer) -> Result<(), String> {
    let whole =
        body::buffer(request, MAX_BUFFERED_BODY).await.map_err(|error| error.to_string())?;
    if let Some(swapped) = replacer.replace(&whole) {
        body::set(request, Bytes::from_owner(Zeroizing::new(swapped)));
    }
    Ok(())
}

impl Escape {
    fn apply(self, text: &str) -> Zeroizing<Vec<u8>> {
        // Room for the worst case, since growing would leave a copy behind.
        let mut escaped = Zeroizing::new(Vec::with_capacity(3 * text.len()));
        match self {
            Self::None => escaped.extend(text.bytes()),
            Self::Url => escaped.extend(utf8_percent_encode(text, RESERVED).flat_map(str::bytes)),
            // A tab is the only control character that a secret may have.
            Self::Json => text.bytes().for_each(|byte| match byte {
                b'"' | b'\\' => escaped.extend([b'\\', byte]),
                b'\t' => escaped.extend(b"\\t"),
                _ => escaped.push(byte),
            }),
        }
        escaped
    }
}
