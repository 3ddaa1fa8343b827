//! Path patterns: `*` matches within one segment, and `**` matches any number of segments.
//!
//! Servers disagree on what a path means, so a path has two readings: with an encoded slash or a
//! backslash as a separator, and as part of its segment. An allow rule must match both, and a
//! deny rule need match only one. A path with dot segments has no safe reading at all.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::Invalid;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PathPattern(Readings);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Readings {
    whole: Vec<Vec<u8>>,
    split: Vec<Vec<u8>>,
}

impl Readings {
    /// `None` if any server might take a segment for `.` or `..`.
    pub(crate) fn of(path: &str) -> Option<Self> {
        let whole: Vec<Vec<u8>> = path
            .split('/')
            .filter(|segment| !segment.is_empty())
            .map(|segment| percent_decode_str(segment).collect())
            .collect();
        let split: Vec<Vec<u8>> = whole
            .iter()
            .flat_map(|segment| segment.split(|byte| matches!(byte, b'/' | b'\\')))
            .filter(|segment| !segment.is_empty())
            .map(<[u8]>::to_vec)
            .collect();
        // Servlet containers drop `;parameters` before they resolve dots.
        let is_dots = |segment: &Vec<u8>| {
            matches!(segment.split(|byte| *byte == b';').next(), Some(b"." | b".."))
        };
        (!split.iter().any(is_dots)).then_some(Self { whole, split })
    }
}

impl PathPattern {
    /// Whether the pattern matches each of the two readings.
    pub(crate) fn matches(&self, path: &Readings) -> [bool; 2] {
        [(&self.0.whole, &path.whole), (&self.0.split, &path.split)].map(|(pattern, path)| {
            let segment = |glob: &Vec<u8>, text: &Vec<u8>| {
                wildcard_match(glob, text, |byte| *byte == b'*', u8::eq)
            };
            wildcard_match(pattern, path, |glob| glob == b"**", segment)
        })
    }
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |cure| Invalid(format!("{text:?} is not a path pattern: {cure}"));
        if !text.starts_with('/') {
            return Err(invalid("start it with /"));
        }
        if text.contains(['?', '#']) {
            return Err(invalid("rules do not see the query or the fragment"));
        }
        if text.split('/').any(|segment| segment.contains("**") && segment != "**") {
            return Err(invalid("** must be a whole segment"));
        }
        Readings::of(text).map(Self).ok_or_else(|| invalid("leave out . and .. segments"))
    }
}

/// Matches in time proportional to `pattern × text`: only the latest star is ever retried.
fn wildcard_match<T>(
    pattern: &[T],
    text: &[T],
    is_star: impl Fn(&T) -> bool,
    same: impl Fn(&T, &T) -> bool,
) -> bool {
    let (mut p, mut t) = (0, 0);
    let mut retry = None;
    while let Some(item) = text.get(t) {
        match (pattern.get(p), retry) {
            (Some(glob), _) if is_star(glob) => {
                p += 1;
                retry = Some((p, t));
            }
            (Some(glob), _) if same(glob, item) => (p, t) = (p + 1, t + 1),
            (_, Some((after_star, from))) => {
                (p, t) = (after_star, from + 1);
                retry = Some((p, t));
            }
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(is_star)
}
