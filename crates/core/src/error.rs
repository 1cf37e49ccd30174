//! The one error type: a cause, a fix, and the exit code they lead to.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A result whose error can be shown to the user as it is.
pub type Result<T> = std::result::Result<T, Error>;

/// Whose move it is after an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// Bad usage or unusable input: nothing ran.
    Usage,
    /// A run or a check failed.
    Failed,
}

/// What went wrong and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    /// Decides the exit code.
    pub kind: ErrorKind,
    /// What was wanted and what was found.
    pub message: String,
    /// The next step, where one is known.
    pub fix: Option<String>,
}

impl Error {
    /// Bad usage or unusable input: exit code 2.
    pub fn usage(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Usage, message: message.into(), fix: None }
    }

    /// A failed run or check: exit code 1.
    pub fn failed(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Failed, message: message.into(), fix: None }
    }

    #[must_use]
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// Shows it on stderr, with its fix.
    pub fn log(&self) {
        tracing::error!(fix = self.fix, "{}", self.message);
    }

    /// The code that a program ends with after this error.
    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Usage => 2,
            ErrorKind::Failed => 1,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Meant for `fs_err`'s errors, which name the path.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let failed = Self::failed(error.to_string());
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
                failed.fix("free some space there, or choose a folder on another disk")
            }
            _ => failed,
        }
    }
}
