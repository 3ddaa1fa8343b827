//! The OAuth2 client credentials grant (RFC 6749, section 4.4).

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use sandgate_policies::OAuth2;
use serde::Deserialize;
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::{
    secret::{Secret, basic_auth_header},
    upstream::{Connector, PostError},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 64 << 10;
/// In seconds, for a server that sends no `expires_in`.
const DEFAULT_LIFETIME: u32 = 300;

/// Never quotes the endpoint's reply, which may echo the client secret.
#[derive(Debug, thiserror::Error)]
pub(super) enum TokenError {
    #[error("its token endpoint failed: {0}")]
    Post(#[from] PostError),
    #[error("its token endpoint failed: status {0}")]
    Status(StatusCode),
    #[error("its token endpoint failed: length limit exceeded")]
    TooLong,
    #[error("its token endpoint sent no access_token")]
    NoToken,
}

#[derive(Deserialize)]
struct Grant {
    access_token: Secret,
    /// A number, though some servers send it as a string.
    #[serde(default)]
    expires_in: serde_json::Value,
}

/// An access token, and how long it lasts.
pub(super) async fn request_token(
    client: &OAuth2,
    secret: &Secret,
    connector: &Connector,
) -> Result<(Secret, Duration), TokenError> {
    let reply = timeout(REQUEST_TIMEOUT, post(client, secret, connector))
        .await
        .map_err(PostError::from)??;
    let grant: Grant = serde_json::from_slice(&reply).map_err(|_| TokenError::NoToken)?;
    let seconds = grant.expires_in.to_string().trim_matches('"').parse::<f64>();
    let seconds = seconds.map_or(DEFAULT_LIFETIME, |seconds| seconds as u32);
    Ok((grant.access_token, Duration::from_secs(seconds.max(1).into())))
}

async fn post(
    client: &OAuth2,
    secret: &Secret,
    connector: &Connector,
) -> Result<Zeroizing<Vec<u8>>, TokenError> {
    let mut headers = HeaderMap::new();
    headers.insert(header::ACCEPT, HeaderValue::from_static("application/json"));
    headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/x-www-form-urlencoded"),
    );

    let encode = |text: &str| {
        Zeroizing::new(form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>())
    };
    let id = encode(&client.client_id);
    let secret = encode(secret.expose());
    let scope = encode(&client.scopes.join(" "));
    let mut form = vec!["grant_type=client_credentials"];
    if !scope.is_empty() {
        form.extend(["&scope=", &scope]);
    }
    if client.credentials_in_body {
        form.extend(["&client_id=", &id, "&client_secret=", &secret]);
    } else {
        let pair = Zeroizing::new([id.as_str(), &secret].join(":"));
        headers.insert(
            header::AUTHORIZATION,
            basic_auth_header(pair.as_bytes()).map_err(PostError::from)?,
        );
    }
    let body = Bytes::from_owner(Zeroizing::new(form.concat().into_bytes()));

    let mut response = connector.post(&client.token_url, headers, body, REQUEST_TIMEOUT).await?;
    if !response.status().is_success() {
        return Err(TokenError::Status(response.status()));
    }
    // Allocated at its limit, since growing would leave a copy of the token behind.
    let mut reply = Zeroizing::new(Vec::with_capacity(MAX_REPLY));
    while let Some(chunk) = response.chunk().await.map_err(PostError::from)? {
        if reply.len() + chunk.len() > MAX_REPLY {
            return Err(TokenError::TooLong);
        }
        reply.extend_from_slice(&chunk);
    }
    Ok(reply)
}
