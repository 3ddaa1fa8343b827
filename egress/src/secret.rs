//! A secret value, and the header values that carry one.

use std::sync::Arc;

use bytes::Bytes;
use data_encoding::BASE64;
use http::{HeaderValue, header::InvalidHeaderValue};
use serde::{Deserialize, Deserializer};
use zeroize::Zeroizing;

/// It has no `Debug`, `Display` or `Serialize`, so it cannot be printed by accident. Clones share
/// one copy, which is wiped when the last is dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<Zeroizing<String>>);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Whether the secret is a valid header value. A line break would let it add headers of its
    /// own.
    pub fn is_one_line(&self) -> bool {
        !self.0.is_empty() && !self.0.chars().any(|c| c.is_ascii_control() && c != '\t')
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(Arc::new(Zeroizing::new(text)))
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // The usual error would quote the value, were it written as a number.
        String::deserialize(input)
            .map(Self::from)
            .map_err(|_| serde::de::Error::custom("a secret must be a string"))
    }
}

/// A header value that is wiped when dropped, and kept out of logs and of HTTP/2's HPACK table.
pub(crate) fn sensitive_header(parts: &[&[u8]]) -> Result<HeaderValue, InvalidHeaderValue> {
    let mut value =
        HeaderValue::from_maybe_shared(Bytes::from_owner(Zeroizing::new(parts.concat())))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Basic credentials, from `user:password`.
pub(crate) fn basic_auth_header(pair: &[u8]) -> Result<HeaderValue, InvalidHeaderValue> {
    sensitive_header(&[b"Basic ", Zeroizing::new(BASE64.encode(pair)).as_bytes()])
}
