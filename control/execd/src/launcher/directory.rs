//! A working directory as requests spell it.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Launcher, is_name_char, variable_of};
use crate::api::ApiError;

impl Launcher {
    /// Expands a leading `~`, and `$NAME` and `${NAME}` from the variables that `command` has so
    /// far. An empty `cwd` leaves the directory as it is.
    pub(crate) fn set_directory(&self, command: &mut Command, cwd: &str) -> Result<(), ApiError> {
        if cwd.is_empty() {
            return Ok(());
        }
        // A directory may really have a dollar in its name.
        let directory = if Path::new(cwd).is_dir() {
            cwd.into()
        } else {
            expand(cwd, self.variable("HOME"), |name| variable_of(command, name))
                .map_err(|name| ApiError::invalid(format!("cwd {cwd}: {name:?} is not set")))?
        };
        require_directory(&directory)?;
        command.current_dir(directory);
        Ok(())
    }
}

/// A failed spawn would not say whether the program or the directory was at fault.
pub(crate) fn require_directory(cwd: &Path) -> Result<(), ApiError> {
    let cause = match fs::metadata(cwd) {
        Ok(metadata) if metadata.is_dir() => return Ok(()),
        Ok(_) => ErrorKind::NotADirectory.into(),
        Err(cause) => cause,
    };
    Err(ApiError::invalid(format!("cwd {}: {cause}", cwd.display())))
}

/// Fails with the name of a variable that is not set.
fn expand(
    mut text: &str,
    home: Option<OsString>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<PathBuf, &str> {
    let mut expanded = OsString::new();
    if text == "~" || text.starts_with("~/") {
        expanded = home.ok_or("HOME")?;
        text = &text[1..];
    }
    while let Some((literal, rest)) = text.split_once('$') {
        expanded.push(literal);
        let braced = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or_else(|| {
            rest.split_at(rest.find(|c| !is_name_char(c)).unwrap_or(rest.len()))
        });
        expanded.push(variable(name).ok_or(name)?);
        text = rest;
    }
    expanded.push(text);
    Ok(expanded.into())
}
