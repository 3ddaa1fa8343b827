//! Sets of ports, kept as sorted ranges.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Deserializer, de};
use smallvec::{SmallVec, smallvec};

use crate::Invalid;

/// Port ranges that are sorted, and neither overlap nor touch. Up to two are stored inline, which
/// spares each decision a cache miss.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PortSet(SmallVec<[RangeInclusive<u16>; 2]>);

impl PortSet {
    pub(crate) fn all() -> Self {
        Self(smallvec![0..=u16::MAX])
    }

    /// All but port 0.
    pub(crate) fn usable() -> Self {
        Self(smallvec![1..=u16::MAX])
    }

    /// The ports where a name rule is checked by SNI or Host.
    pub(crate) fn web() -> Self {
        Self(smallvec![80..=80, 443..=443])
    }

    pub fn ranges(&self) -> &[RangeInclusive<u16>] {
        &self.0
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let pairs = self.0.iter().flat_map(|ours| other.0.iter().map(move |theirs| (ours, theirs)));
        let overlaps = pairs.map(|(a, b)| *a.start().max(b.start())..=*a.end().min(b.end()));
        overlaps.filter(|overlap| !overlap.is_empty()).collect()
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        let starts =
            [Some(0)].into_iter().chain(other.0.iter().map(|range| range.end().checked_add(1)));
        let ends = other.0.iter().map(|range| range.start().checked_sub(1)).chain([Some(u16::MAX)]);
        self.intersection(
            &starts.zip(ends).filter_map(|(start, end)| Some(start?..=end?)).collect(),
        )
    }

    pub fn contains(&self, port: u16) -> bool {
        self.range_of(port).is_some()
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|wanted| {
            self.range_of(*wanted.start()).is_some_and(|range| range.end() >= wanted.end())
        })
    }

    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        sets.into_iter().flat_map(|set| set.0.iter().cloned()).collect()
    }

    /// The ports at which membership changes.
    pub(crate) fn edges(&self) -> impl Iterator<Item = u16> {
        let edges =
            |range: &RangeInclusive<u16>| [Some(*range.start()), range.end().checked_add(1)];
        self.0.iter().flat_map(edges).flatten()
    }

    fn range_of(&self, port: u16) -> Option<&RangeInclusive<u16>> {
        let index = self.0.partition_point(|range| *range.end() < port);
        self.0.get(index).filter(|range| range.contains(&port))
    }
}

impl FromIterator<RangeInclusive<u16>> for PortSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let joins = *next.start() <= kept.end().saturating_add(1);
            if joins {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            joins
        });
        Self(ranges.into())
    }
}

/// Such as `22, 8000-8100`.
impl fmt::Display for PortSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ranges = self.0.iter().map(|range| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        f.write_str(&Vec::from_iter(ranges).join(", "))
    }
}

impl FromStr for PortSet {
    type Err = Invalid;

    /// Reads `443` or `8000-8100`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let port = |text: &str| text.trim().parse::<u16>().ok().filter(|port| *port != 0);
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (port(first), port(last)) {
            (Some(first), Some(last)) if first <= last => Ok(Self(smallvec![first..=last])),
            _ => Err(Invalid(format!(
                "{text:?} is not a port from 1 to 65535, or a rising range such as \"8000-8100\""
            ))),
        }
    }
}

impl<'de> Deserialize<'de> for PortSet {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let entries = Vec::<Entry>::deserialize(input)?;
        Ok(Self::union(entries.iter().map(|entry| &entry.0)))
    }
}

/// One element of a `ports` list: a number, or a range in a string.
struct Entry(PortSet);

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Entry;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a port, or a range such as \"8000-8100\"")
            }

            fn visit_i64<E: de::Error>(self, port: i64) -> Result<Entry, E> {
                self.visit_str(&port.to_string())
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Entry, E> {
                text.parse().map(Entry).map_err(E::custom)
            }
        }
        input.deserialize_any(Visitor)
    }
}
