//! TOML text as an editor saved it, and errors that point into it.

use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::file::lenient::{Fault, Lenient};

/// A decoded file.
#[derive(Debug)]
pub struct Source {
    path: PathBuf,
    text: String,
    line_starts: Vec<usize>,
}

/// `file:line:column: cause`. It never quotes the line, which may hold a key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct SourceError {
    path: PathBuf,
    line: Option<usize>,
    column: Option<usize>,
    cause: String,
}

impl Source {
    /// Accepts UTF-8, UTF-16 with a byte order mark, and any line ending.
    pub fn new(path: &Path, bytes: &[u8]) -> Self {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
        Self { path: path.to_owned(), line_starts: line_starts.collect(), text }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Any `T` gets the same leniency: one value stands for a list of one, a number or a boolean may
    /// be in quotes, and keys and enum variants may be in any letter case. An unknown key or variant
    /// gets a suggestion. `toml::Spanned` works. Types that serde buffers (`flatten`, `untagged`)
    /// are read strictly.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, SourceError> {
        let parsed = DeTable::parse(&self.text).map_err(Fault::from).and_then(|table| {
            T::deserialize(Lenient(Spanned::new(table.span(), DeValue::Table(table.into_inner()))))
        });
        parsed.map_err(|Fault { message, span }| match span {
            Some(span) => {
                let line = self.text.lines().nth(self.line(&span) - 1).unwrap_or_default();
                self.error(span, format_args!("{message}{}", invisible_cause(line)))
            }
            None => SourceError::new(&self.path, message),
        })
    }

    pub fn error(&self, span: Range<usize>, cause: impl fmt::Display) -> SourceError {
        let line = self.line(&span);
        let before = self.text.get(self.line_starts[line - 1]..span.start).unwrap_or_default();
        let column = Some(before.chars().count() + 1);
        SourceError { column, ..SourceError::on_line(&self.path, line, cause) }
    }

    /// Resolves a path that this file names, against the file's own directory.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    pub(crate) fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn line(&self, span: &Range<usize>) -> usize {
        self.line_starts.partition_point(|start| *start <= span.start)
    }
}

/// What is wrong with a line that looks right in an editor.
fn invisible_cause(line: &str) -> &'static str {
    if line.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        "; save the file as UTF-8, or as UTF-16 with a byte order mark"
    } else if line.contains(['\u{a0}', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
        // Text that is pasted from a page or a chat brings these.
        "; the line has a no-break space or a curly quote"
    } else {
        ""
    }
}

impl SourceError {
    /// An error about the file as a whole.
    pub fn new(path: &Path, cause: impl fmt::Display) -> Self {
        Self { path: path.to_owned(), line: None, column: None, cause: cause.to_string() }
    }

    pub(crate) fn on_line(path: &Path, line: usize, cause: impl fmt::Display) -> Self {
        Self { line: Some(line), ..Self::new(path, cause) }
    }
}

impl fmt::Display for SourceError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        for number in [self.line, self.column].into_iter().flatten() {
            write!(f, ":{number}")?;
        }
        write!(f, ": {}", self.cause)
    }
}
