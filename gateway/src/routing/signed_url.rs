//! The syntax of a signed URL, which opens one port of one sandbox until a given second.
//!
//! It adds `{expires}` in base 36 and `{signature}` to a route. The signature is `sg` and the first
//! 128 bits of an HMAC-SHA256 in base 32. With an id of 20 characters, the longest host label has
//! exactly 63.

use std::time::{SystemTime, UNIX_EPOCH};

use data_encoding::BASE32_DNSSEC;

/// Tells a signature from the ids that services put in their own paths.
const MARK: &str = "sg";
pub(crate) const TAG_BYTES: usize = 16;
const SIGNATURE_LENGTH: usize = MARK.len() + 26;
const EXPIRY_DIGITS: u32 = 7;

/// In the year 4453.
pub(crate) const MAX_EXPIRY: u64 = 36_u64.pow(EXPIRY_DIGITS) - 1;

/// The two parts that sign a route, as a request presents them, unverified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignedUrl<'a> {
    pub expires: &'a str,
    pub signature: &'a str,
}

impl SignedUrl<'_> {
    pub fn is_well_formed(self) -> bool {
        self.expiry().is_some() && is_signature(self.signature.as_bytes())
    }

    pub(crate) fn expiry(self) -> Option<u64> {
        let canonical =
            self.expires.len() <= EXPIRY_DIGITS as usize && !self.expires.starts_with(['0', '+']);
        u64::from_str_radix(self.expires, 36).ok().filter(|_| canonical)
    }

    pub(crate) fn tag(self) -> Option<[u8; TAG_BYTES]> {
        let signature = Some(self.signature.as_bytes()).filter(|text| is_signature(text))?;
        let mut tag = [0; TAG_BYTES];
        BASE32_DNSSEC.decode_mut(&signature[MARK.len()..], &mut tag).ok()?;
        Some(tag)
    }
}

/// Writes `{expires}` and `{signature}`.
pub(crate) fn encode(expires: u64, tag: &[u8]) -> (String, String) {
    (base_36(expires), MARK.to_owned() + &BASE32_DNSSEC.encode(tag))
}

/// Whether `url` has a signature in it, whichever sandbox that is for.
pub fn appears_in(url: &[u8]) -> bool {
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

fn base_36(number: u64) -> String {
    let rests = std::iter::successors(Some(number), |rest| Some(rest / 36).filter(|&n| n > 0));
    let digits: Vec<_> =
        rests.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect();
    digits.iter().rev().collect()
}
