//! Reads TOML into any struct as its author meant it, where only one meaning is possible: one value
//! for a list, a number or a boolean in quotes, and keys and keywords in any letter case.
//!
//! It is steered by the type that is asked for, so text that is asked for as text is never changed.

use std::{fmt, ops::Range, vec};

use serde::de::{
    self, DeserializeSeed, IntoDeserializer, Unexpected, Visitor, value::MapAccessDeserializer,
};
use serde_spanned::de::{SpannedDeserializer, is_spanned};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

pub(crate) struct Lenient<'i>(pub Spanned<DeValue<'i>>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Fault {
    pub message: String,
    pub span: Option<Range<usize>>,
}

struct Items<'i>(vec::IntoIter<Lenient<'i>>);

/// A table's keys and values, alternating.
struct Entries<'i>(Items<'i>);

/// The known word that `word` is most likely a typo of, if any is close.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.trim().to_lowercase();
    let distances =
        known.into_iter().map(|name| (strsim::osa_distance(&word, &name.to_lowercase()), name));
    let is_close = |(distance, name): &(usize, &str)| {
        *distance <= (name.len() / 3).max(1)
            || word.len() > 2 && (word.starts_with(name) || name.starts_with(&word))
    };
    distances.filter(is_close).min().map(|(_, name)| name)
}

/// The spelling in `known` that differs from `word` only by case and by spaces around it.
fn respell<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let same = |name: &&str| name.eq_ignore_ascii_case(word.trim());
    known.iter().copied().find(same).filter(|_| !known.contains(&word))
}

impl<'i> Lenient<'i> {
    fn read<S: DeserializeSeed<'i>>(self, seed: S) -> Result<S::Value, Fault> {
        let span = self.0.span();
        seed.deserialize(self).map_err(|fault| fault.at(span))
    }

    /// What a string holds, if it is a `T` in quotes.
    fn unquoted<T: std::str::FromStr>(&self) -> Option<T> {
        self.0.get_ref().as_str()?.trim().to_ascii_lowercase().parse().ok()
    }
}

impl<'i> Entries<'i> {
    fn new(table: DeTable<'i>, known: &[&'static str]) -> Self {
        let pairs = table.into_iter().flat_map(|(key, value)| {
            let (span, key) = (key.span(), key.into_inner());
            let key = respell(&key, known).map_or(key, Into::into);
            [Spanned::new(span, DeValue::String(key)), value]
        });
        Self(Items::new(pairs))
    }
}

impl<'i> Items<'i> {
    fn new(values: impl IntoIterator<Item = Spanned<DeValue<'i>>>) -> Self {
        Self(Vec::from_iter(values.into_iter().map(Lenient)).into_iter())
    }
}

macro_rules! also_in_quotes {
    ($visit:ident: $($method:ident)+) => {$(
        fn $method<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, Fault> {
            match self.unquoted() {
                Some(value) => visitor.$visit(value),
                None => self.deserialize_any(visitor),
            }
        }
    )+};
}

impl<'i> de::Deserializer<'i> for Lenient<'i> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, Fault> {
        let span = self.0.span();
        match self.0.into_inner() {
            // A denial of a garbled path would deny nothing.
            DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(Fault { message: "this text cannot be decoded".into(), span: Some(span) })
            }
            DeValue::String(text) => visitor.visit_string(text.into_owned()),
            DeValue::Array(items) => visitor.visit_seq(Items::new(items)),
            DeValue::Table(table) => visitor.visit_map(Entries::new(table, &[])),
            DeValue::Integer(number)
                if let Ok(number) = i64::from_str_radix(number.as_str(), number.radix()) =>
            {
                visitor.visit_i64(number)
            }
            scalar => {
                Ok(ValueDeserializer::from(Spanned::new(span, scalar)).deserialize_any(visitor)?)
            }
        }
    }

    also_in_quotes!(visit_bool: deserialize_bool);
    also_in_quotes!(visit_f64: deserialize_f32 deserialize_f64);
    also_in_quotes!(visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    also_in_quotes!(visit_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);

    fn deserialize_seq<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.0.get_ref() {
            DeValue::Array(_) => self.deserialize_any(visitor),
            _ => visitor.visit_seq(Items::new([self.0])),
        }
    }

    fn deserialize_option<V: Visitor<'i>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'i>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'i>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let span = self.0.span();
        if is_spanned(name) {
            return visitor.visit_map(SpannedDeserializer::new(self, span));
        }
        match self.0.into_inner() {
            DeValue::Table(table) => visitor.visit_map(Entries::new(table, fields)),
            // serde would fill the fields from a list by position.
            DeValue::Array(_) => {
                Err(de::Error::custom("expected one table, as in [name], and found a list"))
            }
            other => Self(Spanned::new(span, other)).deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'i>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        match self.0.into_inner() {
            DeValue::String(word) => {
                visitor.visit_enum(respell(&word, variants).unwrap_or(&word).into_deserializer())
            }
            DeValue::Table(table) if table.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries::new(table, variants)))
            }
            _ => Err(de::Error::custom(format_args!("expected {}", one_of(variants)))),
        }
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'i>>
        i128 u128 char str string bytes byte_buf map unit unit_struct tuple tuple_struct identifier
        ignored_any
    }
}

impl<'i> IntoDeserializer<'i, Fault> for Lenient<'i> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'i> de::SeqAccess<'i> for Items<'i> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'i>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }
}

impl<'i> de::MapAccess<'i> for Entries<'i> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'i>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        de::SeqAccess::next_element_seed(&mut self.0, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'i>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        self.next_key_seed(seed)?.ok_or_else(|| de::Error::custom("a key has no value"))
    }
}

impl Fault {
    /// An error keeps the position of the innermost value that has one.
    fn at(self, span: Range<usize>) -> Self {
        Self { span: self.span.or(Some(span)), ..self }
    }

    fn unknown(what: &str, word: &str, known: &[&str]) -> Self {
        de::Error::custom(match closest(word, known.iter().copied()) {
            Some(meant) => format!("unknown {what}; did you mean `{meant}`?"),
            None => format!("unknown {what}, expected {}", one_of(known)),
        })
    }
}

/// A value that is out of place may be a pasted secret, so none is quoted.
impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { message: message.to_string(), span: None }
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        Self::unknown(&format!("field `{}`", field.escape_debug()), field, known)
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("keyword", variant, known)
    }

    fn invalid_type(found: Unexpected, expected: &dyn de::Expected) -> Self {
        let found = match found {
            Unexpected::Str(_) => Unexpected::Other("string"),
            Unexpected::Signed(_) | Unexpected::Unsigned(_) => Unexpected::Other("integer"),
            other => other,
        };
        Self::custom(format_args!("invalid type: {found}, expected {expected}"))
    }

    fn duplicate_field(field: &'static str) -> Self {
        Self::custom(format_args!("`{field}` is here in two spellings; write it one way"))
    }
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        let message = match error.message() {
            cause if cause.contains("recursion") => {
                "tables and lists nest deeper than the limit of 80"
            }
            cause => cause,
        };
        Self { message: message.to_owned(), span: error.span() }
    }
}

fn one_of(known: &[&str]) -> String {
    format!("one of `{}`", known.join("`, `"))
}
