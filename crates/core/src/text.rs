//! The one place where a user's file becomes text.

use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// Reads a file of at most `limit` bytes. See [`read_from`].
pub fn read(path: &Path, limit: usize) -> Result<String> {
    let file = fs_err::File::open(path).map_err(unreadable)?;
    read_from(file, &path.display().to_string(), limit)
}

/// Reads UTF-8, or what a byte order mark says, and drops that mark. A source beyond the limit is refused at once.
pub fn read_from(source: impl Read, name: &str, limit: usize) -> Result<String> {
    let bytes = read_bytes(source, name, limit)?;
    decode(&bytes).ok_or_else(|| Error::usage(format!("{name} is not UTF-8 text")).fix("save it as UTF-8"))
}

/// All of a source that has at most `limit` bytes.
pub fn read_bytes(source: impl Read, name: &str, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > limit {
        let size =
            if limit >> 20 > 0 { format!("{} MiB", limit >> 20) } else { format!("{} KiB", limit >> 10) };
        return Err(Error::usage(format!("{name} is larger than {size}"))
            .fix("check that it is the right file, or split it"));
    }
    Ok(bytes)
}

/// The text without its byte order mark. `None` if the bytes are not text.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (!has_errors).then(|| text.into_owned())
}

/// Text for one line of a terminal, with its control characters spelled out.
pub fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

fn unreadable(error: std::io::Error) -> Error {
    Error::usage(error.to_string()).fix("check the file's name and permissions")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_an_editor_marked_it() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0"] {
            assert_eq!(read_from(bytes, "file", 1 << 10).as_deref(), Ok("aé"));
        }
        assert_eq!(read_from(&b"a\xe9"[..], "file", 1 << 10).unwrap_err().message, "file is not UTF-8 text");
        assert_eq!(
            read_from(std::io::repeat(0), "file", 1 << 20).unwrap_err().message,
            "file is larger than 1 MiB"
        );
    }
}
