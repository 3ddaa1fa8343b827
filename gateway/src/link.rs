//! Signed links: the proof that opens one port of one sandbox until a given second.
//!
//! A link is `{expires}` in base 36 and `{signature}`, which is `sg` and the first 128 bits of an
//! HMAC-SHA256 in base 32. With an id of 20 characters, the longest host label has exactly 63.

use std::fmt;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use data_encoding::BASE32_DNSSEC;
use ring::hmac::{self, HMAC_SHA256};
use subtle::ConstantTimeEq;

use crate::refusal::Refusal;
use crate::route::Tokens;

/// Tells a signature from the ids that services put in their own paths.
const MARK: &str = "sg";
const TAG_BYTES: usize = 16;
const SIGNATURE_LENGTH: usize = MARK.len() + 26;
const EXPIRY_DIGITS: u32 = 7;
const SHORTEST_KEY: usize = 16;

/// In the year 4453.
pub(crate) const LATEST_EXPIRY: u64 = 36_u64.pow(EXPIRY_DIGITS) - 1;

/// An operator's secret that goes into every link.
#[derive(Clone)]
pub struct SigningKey(hmac::Key);

/// The text is too short to be a [`SigningKey`].
#[derive(Debug, thiserror::Error)]
#[error("a signing key needs at least 16 characters; make one with `openssl rand -hex 32`")]
pub struct ShortKey;

impl FromStr for SigningKey {
    type Err = ShortKey;

    fn from_str(text: &str) -> Result<Self, ShortKey> {
        if text.len() < SHORTEST_KEY {
            return Err(ShortKey);
        }
        Ok(Self(hmac::Key::new(HMAC_SHA256, text.as_bytes())))
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SigningKey").finish_non_exhaustive()
    }
}

/// A link as a request presents it, unchecked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link<'a> {
    pub(crate) expires: &'a str,
    pub(crate) signature: &'a str,
}

impl Link<'_> {
    pub(crate) fn is_well_formed(self) -> bool {
        self.expiry().is_some() && is_signature(self.signature.as_bytes())
    }

    pub(crate) fn expiry(self) -> Option<u64> {
        let canonical =
            self.expires.len() <= EXPIRY_DIGITS as usize && !self.expires.starts_with(['0', '+']);
        u64::from_str_radix(self.expires, 36).ok().filter(|_| canonical)
    }

    fn tag(self) -> Option<[u8; TAG_BYTES]> {
        let signature = Some(self.signature.as_bytes()).filter(|text| is_signature(text))?;
        let mut tag = [0; TAG_BYTES];
        BASE32_DNSSEC.decode_mut(&signature[MARK.len()..], &mut tag).ok()?;
        Some(tag)
    }
}

/// One sandbox's keys, derived when its route is published. The first signs.
#[derive(Debug)]
pub(crate) struct Keys(Vec<hmac::Key>);

impl Keys {
    /// All three tokens go in, so that the holder of one cannot sign for the ports of another.
    pub(crate) fn derive(signing_keys: &[SigningKey], sandbox: &str, tokens: &Tokens) -> Self {
        let Tokens { execd, policy, access, link_generation } = tokens;
        if access.is_empty() {
            return Self(Vec::new());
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
        Self(match signing_keys {
            [] => vec![derive(&hmac::Key::new(HMAC_SHA256, &[]))],
            keys => keys.iter().map(|key| derive(&key.0)).collect(),
        })
    }

    /// Returns `{expires}` and `{signature}`, or `None` if the sandbox has no secret.
    pub(crate) fn sign(&self, port: u16, expires: u64) -> Option<(String, String)> {
        let tag = tag(self.0.first()?, port, expires);
        let signature = MARK.to_owned() + &BASE32_DNSSEC.encode(&tag.as_ref()[..TAG_BYTES]);
        Some((base_36(expires), signature))
    }

    pub(crate) fn verify(&self, port: u16, link: Link<'_>) -> Result<(), Refusal> {
        let (expires, given) = link.expiry().zip(link.tag()).ok_or(Refusal::InvalidLink)?;
        let signed_by = |key| tag(key, port, expires).as_ref()[..TAG_BYTES].ct_eq(&given).into();
        if !self.0.iter().any(signed_by) {
            return Err(Refusal::InvalidLink);
        }
        if expires <= now() {
            return Err(Refusal::ExpiredLink);
        }
        Ok(())
    }
}

/// Whether `url` has a signature in it, whichever sandbox that is for.
pub(crate) fn appears_in(url: &[u8]) -> bool {
    url.split(|byte| !byte.is_ascii_alphanumeric()).any(is_signature)
}

/// Seconds since the Unix epoch.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(u64::MAX, |since| since.as_secs())
}

fn is_signature(text: &[u8]) -> bool {
    text.len() == SIGNATURE_LENGTH
        && text[..MARK.len()].eq_ignore_ascii_case(MARK.as_bytes())
        && text.iter().all(u8::is_ascii_alphanumeric)
}

fn tag(key: &hmac::Key, port: u16, expires: u64) -> hmac::Tag {
    let message = u128::from(port) << 64 | u128::from(expires);
    hmac::sign(key, &message.to_be_bytes())
}

fn base_36(number: u64) -> String {
    let rests = std::iter::successors(Some(number), |rest| Some(rest / 36).filter(|&n| n > 0));
    let digits: Vec<_> =
        rests.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect();
    digits.iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_stops_working_at_its_second() {
        let tokens = Tokens::new("e".into(), "p".into(), "a".into());
        let keys = Keys::derive(&[], "a", &tokens);
        for (expiry, verdict) in [(now(), Err(Refusal::ExpiredLink)), (now() + 60, Ok(()))] {
            let (expires, signature) = &keys.sign(80, expiry).unwrap();
            assert_eq!(keys.verify(80, Link { expires, signature }), verdict);
        }
    }
}
