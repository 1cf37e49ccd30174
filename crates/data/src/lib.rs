//! The built-in data sets: IDX files, the embedded sample and verified downloads.

mod catalog;
mod download;
mod folder;
mod idx;

use std::path::Path;

use hpurun_core::{DataSource, Dataset, Error, Result};
use sha2::{Digest, Sha256};

use crate::catalog::{FILES, Published};
pub use crate::download::Progress;
use crate::idx::IdxFile;

/// The side of an image, in pixels.
pub const SIDE: usize = 28;
pub const PIXELS: usize = SIDE * SIDE;
/// Labels run from 0 to one less than this.
pub const CLASSES: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Examples {
    /// [`PIXELS`] bytes per image, row by row.
    pub pixels: Vec<u8>,
    /// One per image.
    pub labels: Vec<u8>,
}

/// A data set in memory. Neither part is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Data {
    pub train: Examples,
    pub test: Examples,
    /// Of the content, however it was packed or named.
    pub sha256: String,
    /// Whether this is exactly the data set that was asked for, and not other files in its format.
    pub is_published: bool,
}

/// Reads a data set, after downloading whatever of it the folder lacks.
pub fn load(source: &DataSource, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Data> {
    let published = catalog::published(source.dataset);
    let Some(folder) = &source.folder else {
        let files =
            FILES.iter().zip(catalog::SAMPLE).map(|(file, bytes)| idx::read(bytes, file.kind, file.name));
        return assemble(files.collect::<Result<_>>()?, None).map(|data| Data { is_published: true, ..data });
    };
    let subfolder = if source.dataset == Dataset::FashionMnist { "FashionMNIST" } else { "MNIST" };
    let mirrors = match (&source.mirrors[..], published) {
        ([], Some(published)) => vec![published.mirror.to_owned()],
        (mirrors, _) => mirrors.to_vec(),
    };
    let fetch = download::Fetch { mirrors: &mirrors, idle_timeout: download::IDLE_TIMEOUT };
    load_folder(folder, subfolder, published, &fetch, progress)
}

fn load_folder(
    root: &Path,
    subfolder: &str,
    published: Option<&Published<'_>>,
    fetch: &download::Fetch<'_>,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<Data> {
    let mut found = folder::search(root, subfolder)?;
    if let Some(published) = published.filter(|_| !found.is_complete()) {
        fetch.complete(&found, published, progress)?;
        found = folder::search(root, subfolder)?;
    }
    let files = found.paths()?.into_iter().zip(FILES).map(|(path, file)| idx::read_file(path, file.kind));
    assemble(files.collect::<Result<_>>()?, published)
}

/// Takes the four files in the order of [`FILES`].
fn assemble(files: Vec<IdxFile>, published: Option<&Published<'_>>) -> Result<Data> {
    let digests: Vec<_> = files.iter().map(|file| file.sha256.clone()).collect();
    let Ok([train_images, train_labels, test_images, test_labels]) = <[IdxFile; 4]>::try_from(files) else {
        unreachable!("a data set has four files");
    };
    Ok(Data {
        train: pair(train_images, train_labels)?,
        test: pair(test_images, test_labels)?,
        sha256: hex::encode(Sha256::digest(digests.concat())),
        is_published: published.is_some_and(|published| digests == published.sha256),
    })
}

fn pair(images: IdxFile, labels: IdxFile) -> Result<Examples> {
    let (image_count, label_count) = (images.values.len() / PIXELS, labels.values.len());
    if image_count != label_count {
        let message =
            format!("{} has {image_count} images, but {} has {label_count} labels", images.name, labels.name);
        return Err(
            Error::usage(message).fix("use the two files of one split; train and t10k may be mixed up")
        );
    }
    Ok(Examples { pixels: images.values, labels: labels.values })
}

#[cfg(test)]
mod tests;
