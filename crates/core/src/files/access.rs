//! Who may read a file: its owner, group, mode and ACL.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use xattr::FileExt;

const ACL: &str = "system.posix_acl_access";

/// Opens `file` to those who may use `model`, and to nobody else.
pub fn copy(model: &Path, file: &File) -> io::Result<()> {
    let metadata = std::fs::metadata(model)?;
    // Only root may give a file away.
    let _ = fchown(file, Some(metadata.uid()), None);
    let has_group = fchown(file, None, Some(metadata.gid())).is_ok();
    // The folder may have given the new file an ACL of its own.
    let _ = file.remove_xattr(ACL);
    let has_acl = match xattr::get_deref(model, ACL) {
        Ok(Some(acl)) => has_group && file.set_xattr(ACL, &acl).is_ok(),
        _ => true,
    };
    let mode = match metadata.mode() & 0o777 {
        mode if has_group && has_acl => mode,
        // The group's bits were meant for another group, so this one gets what everybody gets.
        mode => mode & 0o707 | (mode & 0o007) << 3,
    };
    // A file system without modes, such as a mounted bucket, refuses this and has one mode for all files.
    match file.metadata()?.mode() & 0o777 == mode {
        true => Ok(()),
        false => file.set_permissions(Permissions::from_mode(mode)),
    }
}
