//! Signs and verifies signed URLs.

use std::str::FromStr;

use ring::hmac::{self, HMAC_SHA256};
use subtle::ConstantTimeEq;

use crate::protocol::Rejection;
use crate::routing::Tokens;
use crate::routing::signed_url::{self, SignedUrl, TAG_BYTES, now};

const MIN_KEY_LENGTH: usize = 16;

/// An operator's secret that goes into every signed URL.
#[derive(Clone, Debug)]
pub struct SigningKey(hmac::Key);

/// The text is too short to be a [`SigningKey`].
#[derive(Debug, thiserror::Error)]
#[error("a signing key needs at least 16 characters; make one with `openssl rand -hex 32`")]
pub struct ShortKey;

impl FromStr for SigningKey {
    type Err = ShortKey;

    fn from_str(text: &str) -> Result<Self, ShortKey> {
        if text.len() < MIN_KEY_LENGTH {
            return Err(ShortKey);
        }
        Ok(Self(hmac::Key::new(HMAC_SHA256, text.as_bytes())))
    }
}

/// One sandbox's keys. All three tokens go in, so that the holder of one cannot sign for the ports
/// of another.
pub fn derive_keys(signing_keys: &[SigningKey], sandbox: &str, tokens: &Tokens) -> Vec<hmac::Key> {
    let Tokens { execd, policy, access, link_generation } = tokens;
    if access.is_empty() {
        return Vec::new();
    }
    let derive = |key: &hmac::Key| {
        let mut context = hmac::Context::with_key(key);
        for part in ["sandgate link", sandbox, execd, policy, access] {
            context.update(&(part.len() as u64).to_be_bytes());
            context.update(part.as_bytes());
        }
        context.update(&link_generation.to_be_bytes());
        hmac::Key::new(HMAC_SHA256, context.sign().as_ref())
    };
    map_keys(signing_keys, derive)
}

/// Tells the keys apart, and gives none of them away.
pub(crate) fn fingerprints(signing_keys: &[SigningKey]) -> Vec<Vec<u8>> {
    map_keys(signing_keys, |key| hmac::sign(key, b"sandgate fingerprint").as_ref().to_vec())
}

/// With no keys, the empty one stands in.
fn map_keys<T>(signing_keys: &[SigningKey], map: impl Fn(&hmac::Key) -> T) -> Vec<T> {
    match signing_keys {
        [] => vec![map(&hmac::Key::new(HMAC_SHA256, &[]))],
        keys => keys.iter().map(|key| map(&key.0)).collect(),
    }
}

/// Returns `{expires}` and `{signature}`, or `None` if the sandbox has no key.
pub(crate) fn sign(keys: &[hmac::Key], port: u16, expires: u64) -> Option<(String, String)> {
    let tag = tag(keys.first()?, port, expires);
    Some(signed_url::encode(expires, &tag.as_ref()[..TAG_BYTES]))
}

pub fn verify(keys: &[hmac::Key], port: u16, signed: SignedUrl<'_>) -> Result<(), Rejection> {
    let (expires, given) = signed.expiry().zip(signed.tag()).ok_or(Rejection::InvalidSignedUrl)?;
    let signed_by = |key| tag(key, port, expires).as_ref()[..TAG_BYTES].ct_eq(&given).into();
    if !keys.iter().any(signed_by) {
        return Err(Rejection::InvalidSignedUrl);
    }
    if expires <= now() {
        return Err(Rejection::ExpiredSignedUrl);
    }
    Ok(())
}

fn tag(key: &hmac::Key, port: u16, expires: u64) -> hmac::Tag {
    let message = u128::from(port) << 64 | u128::from(expires);
    hmac::sign(key, &message.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signed_url_stops_working_at_its_second() {
        let tokens = Tokens::new("e".into(), "p".into(), "a".into());
        let keys = derive_keys(&[], "a", &tokens);
        for (expiry, verdict) in [(now(), Err(Rejection::ExpiredSignedUrl)), (now() + 60, Ok(()))] {
            let (expires, signature) = &sign(&keys, 80, expiry).unwrap();
            assert_eq!(verify(&keys, 80, SignedUrl { expires, signature }), verdict);
        }
    }
}
