//! The error type for an invalid configuration.

use std::fmt;
use std::path::{Path, PathBuf};

/// Replaces the Rust terms in serde's messages with the terms of the TOML file.
const MESSAGE_REPLACEMENTS: [(&str, &str); 9] = [
    (" field `", " key `"),
    ("unknown variant", "unknown value"),
    ("expected a sequence", "expected a list in square brackets"),
    ("expected u8", "expected a small whole number"),
    ("expected u16", "expected a whole number up to 65535"),
    ("expected u32", "expected a whole number"),
    ("expected u64", "expected a whole number"),
    ("expected usize", "expected a whole number"),
    ("expected f64", "expected a number"),
];

/// A configuration error, displayed as `FILE:LINE: KEY: MESSAGE`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    /// The file, if the configuration came from one.
    pub file: Option<PathBuf>,
    /// The 1-based line number, if known.
    pub line: Option<usize>,
    /// The key with its section, such as `port.mtu`.
    pub key: Option<String>,
    /// What was expected, or what to change.
    pub message: String,
}

impl Error {
    /// An error in the value of `key`.
    pub fn at(key: &str, message: impl Into<String>) -> Self {
        Self {
            key: Some(key.to_owned()),
            ..Self::new(message.into())
        }
    }

    /// Replaces the key.
    pub fn with_key(self, key: &str) -> Self {
        Self {
            key: Some(key.to_owned()),
            ..self
        }
    }

    /// An error that concerns no single key.
    pub fn new(message: String) -> Self {
        Self {
            file: None,
            line: None,
            key: None,
            message,
        }
    }

    pub(crate) fn from_toml(text: &str, key: Option<String>, cause: &toml::de::Error) -> Self {
        let start = cause.span().map(|span| span.start);
        let line = start.map(|start| text.bytes().take(start).filter(|&b| b == b'\n').count() + 1);
        let apply_replacement =
            |message: String, (serde_text, replacement)| message.replace(serde_text, replacement);
        let mut message = MESSAGE_REPLACEMENTS
            .into_iter()
            .fold(cause.message().to_owned(), apply_replacement);
        // A syntax error has no key, so quote the line instead.
        if let (None, Some(source)) = (&key, line.and_then(|line| text.lines().nth(line - 1))) {
            message = format!("{message}, in `{:.80}`", source.trim());
        }
        Self {
            file: None,
            line,
            key,
            message,
        }
    }

    /// Replaces the file.
    pub fn with_file(self, file: Option<&Path>) -> Self {
        Self {
            file: file.map(Path::to_owned),
            ..self
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = match (&self.file, self.line) {
            (Some(file), Some(line)) => Some(format!("{}:{line}", file.display())),
            (Some(file), None) => Some(file.display().to_string()),
            (None, line) => line.map(|line| format!("line {line}")),
        };
        let parts = [
            location.as_deref(),
            self.key.as_deref(),
            Some(&self.message),
        ];
        let text = parts.into_iter().flatten().collect::<Vec<_>>().join(": ");
        // Keys and values are untrusted, so escape terminal control sequences and newlines.
        text.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}
