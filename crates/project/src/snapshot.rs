//! The folder in which a `--snapshot` job runs: the code of the snapshot, with links to everything else.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hpurun_core::Result;

use crate::code::keep_private_as;
use crate::{Code, make_folder_once};

/// How many of the folders above the project get links too, so that `../data` is found.
const LEVELS_ABOVE: usize = 3;

/// Makes `work`, unless an earlier attempt has, and returns the folder in it that stands for `project`.
pub fn lay_out(snapshot: &Path, code: &Code, project: &Path, work: &Path) -> Result<PathBuf> {
    let device = |path: &Path| path.metadata().map(|it| it.dev()).ok();
    let above = project.ancestors().take(LEVELS_ABOVE + 1);
    let top = above.take_while(|it| it.parent().is_some() && device(it) == device(project)).last();
    let top = top.unwrap_or(project);
    let inside = project.strip_prefix(top).unwrap_or(Path::new(""));
    make_folder_once(work, |draft| {
        let copy = draft.join(inside);
        if copy == draft {
            fs_err::remove_dir(draft)?;
        }
        code.copy_to(&copy, &code.with_secrets())?;
        link_what_is_missing(&copy, snapshot, true)?;
        keep_private_as(project, draft)?;
        link_what_is_missing(draft, top, false)
    })?;
    Ok(work.join(inside).components().collect())
}

fn link_what_is_missing(copy: &Path, original: &Path, makes_folders: bool) -> Result<()> {
    // A folder that cannot be listed, or that has gone since, has nothing to link.
    for entry in std::fs::read_dir(original).into_iter().flatten().flatten() {
        let own = copy.join(entry.file_name());
        if makes_folders && entry.path().is_dir() && !own.exists() {
            fs_err::create_dir(&own)?;
        }
        match own.symlink_metadata() {
            Ok(found) if found.is_dir() => link_what_is_missing(&own, &entry.path(), makes_folders)?,
            Ok(_) => {}
            Err(_) => fs_err::os::unix::fs::symlink(entry.path(), own)?,
        }
    }
    Ok(())
}
