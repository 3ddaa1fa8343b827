//! The OAuth2 client credentials grant (RFC 6749, section 4.4).

use std::{error::Error, time::Duration};

use bytes::Bytes;
use data_encoding::BASE64;
use http::{Request, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use sandgate_policies::OAuth2;
use serde::Deserialize;
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::{Secret, inject::header_value};
use crate::outside::Outside;

const REQUEST_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 64 << 10;
/// For a server that does not say.
const DEFAULT_LIFETIME: u32 = 300;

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
    outside: &Outside,
) -> Result<(Secret, Duration), String> {
    let reply = timeout(REQUEST_TIME, post(client, secret, outside))
        .await
        .unwrap_or_else(|late| Err(late.into()));
    let reply = reply.map_err(|error| format!("its token endpoint failed: {error}"))?;
    let grant: Grant =
        serde_json::from_slice(&reply).map_err(|_| "its token endpoint sent no access_token")?;
    let seconds = grant.expires_in.to_string().trim_matches('"').parse::<f64>();
    let seconds = seconds.map_or(DEFAULT_LIFETIME, |seconds| seconds as u32);
    Ok((grant.access_token, Duration::from_secs(seconds.max(1).into())))
}

async fn post(
    client: &OAuth2,
    secret: &Secret,
    outside: &Outside,
) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
    let url: Uri = client.token_url.parse()?;
    let authority = url.authority().ok_or("the URL has no host")?;
    let mut request = Request::post(url.path_and_query().map_or("/", |target| target.as_str()))
        .header(header::HOST, authority.as_str())
        .header(header::ACCEPT, "application/json")
        .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");

    let encode = |text: &str| {
        Zeroizing::new(form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>())
    };
    let (id, secret, scope) =
        (encode(&client.client_id), encode(secret.expose()), encode(&client.scopes.join(" ")));
    let mut form = vec!["grant_type=client_credentials"];
    if !scope.is_empty() {
        form.extend(["&scope=", &scope]);
    }
    if client.credentials_in_body {
        form.extend(["&client_id=", &id, "&client_secret=", &secret]);
    } else {
        let pair = Zeroizing::new([id.as_str(), &secret].join(":"));
        let encoded = Zeroizing::new(BASE64.encode(pair.as_bytes()));
        request =
            request.header(header::AUTHORIZATION, header_value(&[b"Basic ", encoded.as_bytes()])?);
    }
    let request =
        request.body(Full::new(Bytes::from_owner(Zeroizing::new(form.concat().into_bytes()))))?;

    let stream =
        outside.connect_for_operator(authority.host(), authority.port_u16().unwrap_or(443)).await?;
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection);
    let reply = sender.send_request(request).await?;
    if !reply.status().is_success() {
        return Err(format!("status {}", reply.status()).into());
    }
    Ok(Limited::new(reply.into_body(), MAX_REPLY).collect().await?.to_bytes())
}
