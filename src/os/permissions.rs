//! Making a new file as private as the one that it replaces or belongs to.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

const GROUP_BITS: u32 = 0o070;

/// Who may use a file.
#[derive(Clone, Copy)]
pub(crate) struct FileMode {
    bits: u32,
    owner: u32,
    group: u32,
}

impl FileMode {
    pub(crate) fn of(file: &Metadata) -> Self {
        Self { bits: file.mode() & 0o666, owner: file.uid(), group: file.gid() }
    }

    pub(crate) fn read_only(self) -> Self {
        Self { bits: self.bits & 0o444, ..self }
    }

    /// Makes a new file with this mode. At no moment is it more open than that.
    pub(crate) fn create(self, path: &Path) -> io::Result<File> {
        let for_owner = self.bits & 0o600;
        let file =
            File::options().read(true).write(true).create_new(true).mode(for_owner).open(path)?;
        self.apply(&file);
        Ok(file)
    }

    /// Does what the file system allows; some have no permissions at all.
    pub(crate) fn apply(self, file: &File) {
        // Only root may change a file's owner. If the group cannot be set either, the file's own
        // group gets no more rights than everyone else.
        let has_group = fchown(file, Some(self.owner), Some(self.group)).is_ok()
            || fchown(file, None, Some(self.group)).is_ok();
        let for_others = (self.bits & 0o007) << 3;
        let bits = if has_group { self.bits } else { self.bits & (!GROUP_BITS | for_others) };
        let _ = file.set_permissions(Permissions::from_mode(bits));
    }
}
