//! Results, which go to stdout.

use std::io::{self, Write};

use hpurun_core::{Error, Result};
use serde::Serialize;

/// Prints text as it is. A reader that has left, such as `head`, is no error.
pub fn text(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failed(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints one JSON document.
pub fn json(value: &impl Serialize) -> Result<()> {
    let document = serde_json::to_string_pretty(value).map_err(|error| Error::failed(error.to_string()))?;
    text(&(document + "\n"))
}
