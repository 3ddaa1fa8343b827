//! Host names, and the patterns that rules match them with.

use std::{borrow::Borrow, fmt, net::IpAddr, str::FromStr, sync::Arc};

use foldhash::HashSet;

use crate::Invalid;

/// A DNS name in its one spelling: lower case, punycode, no trailing dot, and never an address.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host(Arc<str>);

/// `example.com`, or `*.example.com` for its subdomains at any depth.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum HostPattern {
    Exact(Host),
    Subdomains(Host),
}

impl Host {
    /// Reads a name as it travels in SNI or a Host header. Only ASCII counts there: a server would
    /// not apply the Unicode mapping that we might.
    pub fn from_wire(name: &[u8]) -> Option<Self> {
        let name = name.strip_suffix(b".").unwrap_or(name);
        Self::from_labels(name.split(|byte| *byte == b'.'))
    }

    /// Reads the labels of a DNS question. A dot inside a label makes the name invalid, or one
    /// label could pose as two.
    pub fn from_labels<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let mut name = [0; 254];
        let mut length = 0;
        let mut ends_in_number = true;
        for label in labels {
            let plain = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
            if !(1..=63).contains(&label.len()) || !label.iter().all(plain) {
                return None;
            }
            name.get_mut(length..length + label.len())?.copy_from_slice(label);
            length += label.len();
            *name.get_mut(length)? = b'.';
            length += 1;
            ends_in_number = label.iter().all(u8::is_ascii_digit);
        }
        if ends_in_number {
            return None;
        }
        let name = &mut name[..length - 1];
        name.make_ascii_lowercase();
        Some(Self(str::from_utf8(name).ok()?.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The domains above this name, nearest first.
    pub(crate) fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Exact(name) => name == host,
            Self::Subdomains(domain) => host.parents().any(|parent| parent == domain.as_str()),
        }
    }

    /// Higher for a pattern that says more of a name.
    pub(crate) fn precision(&self) -> usize {
        match self {
            Self::Exact(_) => usize::MAX,
            Self::Subdomains(domain) => domain.0.len(),
        }
    }

    /// A name that matches, and that no narrower pattern is likely to.
    pub(crate) fn example(&self) -> Option<Host> {
        match self {
            Self::Exact(host) => Some(host.clone()),
            Self::Subdomains(domain) => Host::from_wire(format!("_.{domain}").as_bytes()),
        }
    }
}

/// A set of patterns, indexed so that an overlap test takes the same time however many there are.
#[derive(Default)]
pub(crate) struct Patterns<'a> {
    exact: HashSet<&'a str>,
    wildcards: HashSet<&'a str>,
    /// The domains that have a matching name below them.
    above: HashSet<&'a str>,
}

impl Patterns<'_> {
    /// Whether some name matches both `pattern` and one of these.
    pub(crate) fn overlap(&self, pattern: &HostPattern) -> bool {
        let (name, set) = match pattern {
            HostPattern::Exact(host) => (host, &self.exact),
            HostPattern::Subdomains(domain) => (domain, &self.above),
        };
        set.contains(name.as_str()) || name.parents().any(|parent| self.wildcards.contains(parent))
    }
}

impl<'a> FromIterator<&'a HostPattern> for Patterns<'a> {
    fn from_iter<I: IntoIterator<Item = &'a HostPattern>>(patterns: I) -> Self {
        let mut all = Self::default();
        for pattern in patterns {
            let (HostPattern::Exact(name) | HostPattern::Subdomains(name)) = pattern;
            all.above.extend(name.parents());
            if matches!(pattern, HostPattern::Exact(_)) {
                all.exact.insert(name.as_str());
            } else {
                all.wildcards.insert(name.as_str());
                all.above.insert(name.as_str());
            }
        }
        all
    }
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let ascii = idna::domain_to_ascii(text.trim()).ok();
        ascii.and_then(|name| Self::from_wire(name.as_bytes())).ok_or_else(|| not_a_host(text))
    }
}

impl FromStr for HostPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pattern = match text.trim().strip_prefix("*.") {
            Some(domain) => domain.parse().map(Self::Subdomains),
            None => text.parse().map(Self::Exact),
        };
        pattern.map_err(|_| not_a_host(text))
    }
}

fn not_a_host(text: &str) -> Invalid {
    let address = text.split('/').next().unwrap_or(text).trim();
    let bare = text.trim().trim_start_matches(['*', '.']);
    if text.trim().starts_with(['*', '.']) && !bare.contains('*') && bare.parse::<Host>().is_ok() {
        return Invalid(format!(
            "{text:?} is not a host name: did you mean \"*.{bare}\" for its subdomains, or {bare:?} for the name itself?"
        ));
    }
    let cure = if address.parse::<IpAddr>().is_ok() {
        "addresses go under `cidrs`"
    } else if text.trim().contains([',', ';', ' ']) {
        "give each name its own quotes, as in [\"a.example\", \"b.example\"]"
    } else if text.contains('/') {
        "write the name alone, with no scheme or path"
    } else if text.contains(':') {
        "ports go under `ports`"
    } else if text.trim() == "*" {
        "to cover every name, set the default action"
    } else if text.trim().trim_start_matches("*.").contains('*') || text.contains("*.*") {
        "a wildcard must be the whole first label, as in *.example.com"
    } else {
        "use labels of 1 to 63 letters, digits, hyphens or underscores, 253 characters in all"
    };
    Invalid(format!("{text:?} is not a host name: {cure}"))
}

impl Borrow<str> for Host {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(host) => write!(f, "{host}"),
            Self::Subdomains(domain) => write!(f, "*.{domain}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_name_is_one_host() {
        for spelling in ["Bücher.example", "xn--bcher-kva.EXAMPLE.", " BÜCHER.example "] {
            assert_eq!(spelling.parse::<Host>().unwrap().as_str(), "xn--bcher-kva.example");
        }
    }

    #[test]
    fn patterns_overlap_if_some_name_matches_both() {
        let names = ["c", "b.c", "a.b.c", "x.c"];
        let texts = names.iter().flat_map(|name| [name.to_string(), format!("*.{name}")]);
        let all: Vec<HostPattern> = texts.map(|text| text.parse().unwrap()).collect();
        let within = |a: &HostPattern, b: &HostPattern| b.matches(&a.example().unwrap());
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let expected = within(a, b) || within(b, a);
            assert_eq!(Patterns::from_iter([a]).overlap(b), expected, "{a} {b}");
        }
    }

    #[test]
    fn a_label_cannot_pose_as_two() {
        assert!(Host::from_labels([&b"x.example"[..], b"com"]).is_none());
        assert!(Host::from_labels([&b"x"[..], b"example", b"com"]).is_some());
    }

    #[test]
    fn addresses_and_odd_bytes_on_the_wire_are_not_hosts() {
        for name in ["", ".", "a..b", "a.b..", "203.0.113.1", "::1", "a\0.b", "a b", "ü.example"] {
            assert_eq!(Host::from_wire(name.as_bytes()), None, "{name:?}");
        }
    }

    #[test]
    fn a_name_may_have_253_characters() {
        let name = |length: usize| "a.".repeat(125) + &"b".repeat(length - 250);
        assert!(Host::from_wire(name(253).as_bytes()).is_some());
        assert!(Host::from_wire(name(254).as_bytes()).is_none());
    }
}
