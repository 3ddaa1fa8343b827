//! The `Range` header, for a single range of bytes.

use std::ops::Range;

use axum::http::HeaderValue;

use crate::api::ApiError;

#[derive(Clone, Copy)]
pub(super) enum ByteRange {
    /// Both ends are included.
    Between { first: u64, last: u64 },
    /// This many bytes at the end.
    Suffix(u64),
}

impl ByteRange {
    pub(super) fn parse(header: &HeaderValue) -> Result<Self, ApiError> {
        header.to_str().ok().and_then(Self::from_text).ok_or_else(|| {
            ApiError::invalid(format!("Range {header:?} is not one range, such as bytes=0-1023"))
        })
    }

    /// The bytes that a file of this size has in the range, if it has any.
    pub(super) fn within(self, size: u64) -> Option<Range<u64>> {
        let bytes = match self {
            Self::Between { first, last } => first..last.saturating_add(1).min(size),
            Self::Suffix(length) => size.saturating_sub(length)..size,
        };
        (!bytes.is_empty()).then_some(bytes)
    }

    fn from_text(text: &str) -> Option<Self> {
        let (first, last) = match text.strip_prefix("bytes=")?.trim().split_once('-')? {
            ("", length) => return length.parse().ok().map(Self::Suffix),
            (first, "") => (first.parse().ok()?, u64::MAX),
            (first, last) => (first.parse().ok()?, last.parse().ok()?),
        };
        (first <= last).then_some(Self::Between { first, last })
    }
}
