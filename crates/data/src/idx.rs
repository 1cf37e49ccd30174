//! The IDX format: a big-endian header of type and dimensions, then the bytes.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use hpurun_core::{Error, Result};
use sha2::{Digest, Sha256};

use crate::{CLASSES, PIXELS, SIDE};

/// Every rank holds the whole set, and this many images are 7.8 GB.
const MAX_EXAMPLES: u32 = 10_000_000;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Images,
    Labels,
}

#[derive(Debug)]
pub(crate) struct IdxFile {
    pub name: String,
    pub values: Vec<u8>,
    /// Of the unpacked file.
    pub sha256: String,
}

pub(crate) fn read_file(path: &Path, kind: Kind) -> Result<IdxFile> {
    let file = fs_err::File::open(path)
        .map_err(|error| Error::usage(error.to_string()).fix("make the file readable for this user"))?;
    read(BufReader::new(file), kind, &path.display().to_string())
}

/// Reads a gzipped or plain file. Browsers unpack downloads and keep the `.gz`, so the content decides.
pub(crate) fn read(mut source: impl BufRead, kind: Kind, name: &str) -> Result<IdxFile> {
    let parsed = match source.fill_buf() {
        Ok(start) if start.starts_with(&GZIP_MAGIC) => parse(MultiGzDecoder::new(source), kind),
        Ok(_) => parse(source, kind),
        Err(error) => Err(unreadable(error)),
    };
    let (values, sha256) =
        parsed.map_err(|error| Error { message: format!("{name} {}", error.message), ..error })?;
    Ok(IdxFile { name: name.to_owned(), values, sha256 })
}

fn damaged(what: impl Into<String>) -> Error {
    Error::usage(what).fix("copy or download the file again")
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("is truncated"),
        _ => damaged(format!("cannot be read: {error}")),
    }
}

fn parse(mut source: impl Read, kind: Kind) -> Result<(Vec<u8>, String)> {
    let mut digest = Sha256::new();
    let mut word = || {
        let mut bytes = [0; 4];
        source.read_exact(&mut bytes).map_err(unreadable)?;
        digest.update(bytes);
        Ok::<_, Error>(u32::from_be_bytes(bytes))
    };
    let swapped = |what| Err(Error::usage(what).fix("the image and label files may be swapped"));
    match (word()?, kind) {
        (0x803, Kind::Images) | (0x801, Kind::Labels) => {}
        (0x801, Kind::Images) => return swapped("contains labels, not images"),
        (0x803, Kind::Labels) => return swapped("contains images, not labels"),
        _ => return Err(damaged("is not an IDX file of unsigned bytes")),
    }
    let count = word()?;
    let example_size = match kind {
        Kind::Labels => 1,
        Kind::Images => match [word()?, word()?].map(|side| side as usize) {
            [SIDE, SIDE] => PIXELS,
            [rows, columns] => {
                return Err(Error::usage(format!("contains images of {rows} x {columns} pixels"))
                    .fix("the built-in models take 28 x 28; train your own script with `hpurun run`"));
            }
        },
    };
    if !(1..=MAX_EXAMPLES).contains(&count) {
        return Err(damaged(format!("declares {count} examples, but a file must have 1 to {MAX_EXAMPLES}")));
    }

    // The buffer grows with what arrives, never with what the header claims.
    let claimed = count as usize * example_size;
    let mut values = Vec::new();
    source.take(claimed as u64 + 1).read_to_end(&mut values).map_err(unreadable)?;
    if values.len() < claimed {
        let held = values.len() / example_size;
        return Err(damaged(format!(
            "is truncated: its header declares {count} examples, but it contains {held}"
        )));
    }
    if values.len() > claimed {
        return Err(damaged(format!("contains more than the {count} examples that its header declares")));
    }
    if kind == Kind::Labels
        && let Some((index, label)) =
            values.iter().enumerate().find(|(_, label)| usize::from(**label) >= CLASSES)
    {
        return Err(Error::usage(format!("has label {label} at example {index}"))
            .fix("the built-in models take labels 0 to 9; train your own script with `hpurun run`"));
    }
    values.shrink_to_fit();
    digest.update(&values);
    Ok((values, hex::encode(digest.finalize())))
}
