//! The file named by `EXECD_ENVS`, through which one command sets variables for later ones.
//!
//! An entry is `NAME=bare`, `NAME='literal'` or `NAME="with \n escapes"`, and a quoted value may
//! span lines. Nothing is expanded, so the SDK's `set_env` keeps every value as it was given.

use std::path::Path;

use super::is_name_char;
use crate::api::{ApiError, Context};
use crate::disk;

pub(super) fn load(path: &Path) -> Result<Vec<(String, String)>, ApiError> {
    let text = disk::read_settings(path).cannot(format_args!("read {}", path.display()))?;
    Ok(parse(&text))
}

/// A malformed line is passed over: refusing it would also refuse the command that repairs it.
fn parse(mut text: &str) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    while !text.is_empty() {
        if let Some((name, value, rest)) = entry(text) {
            if !value.contains('\0') {
                variables.push((name.to_owned(), value));
            }
            text = rest;
        }
        text = text.split_once('\n').map_or("", |(_, next)| next);
    }
    variables
}

/// Returns the name and value that `text` starts with, and what follows them.
fn entry(text: &str) -> Option<(&str, String, &str)> {
    let text = text.trim_start_matches([' ', '\t']);
    let text = text.strip_prefix("export ").unwrap_or(text);
    let (name, rest) = text.split_at(text.find(|c| !is_name_char(c))?);
    let rest = rest.strip_prefix('=').filter(|_| !name.is_empty())?;

    let (value, rest) = if let Some(quoted) = rest.strip_prefix('\'') {
        let (value, rest) = quoted.split_once('\'')?;
        (value.to_owned(), rest)
    } else if let Some(quoted) = rest.strip_prefix('"') {
        unescape(quoted)?
    } else {
        let (value, rest) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
        (value.trim().to_owned(), rest)
    };
    Some((name, value, rest))
}

/// Reads up to the closing double quote, and returns the value and what follows it.
fn unescape(quoted: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut chars = quoted.chars();
    loop {
        match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => match chars.next()? {
                'n' => value.push('\n'),
                'r' => value.push('\r'),
                't' => value.push('\t'),
                c @ ('\\' | '"' | '$') => value.push(c),
                c => value.extend(['\\', c]),
            },
            c => value.push(c),
        }
    }
}
