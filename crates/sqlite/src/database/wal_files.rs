//! The `-wal` and `-shm` files of a database, identified by inode. SQLite pairs them with a database only by name.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId {
    device: u64,
    inode: u64,
}

impl From<&Metadata> for FileId {
    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

pub(super) fn find_metadata(path: &Path) -> io::Result<Option<Metadata>> {
    ignore_not_found(path.metadata())
}

pub(super) fn find_file_id(path: &Path) -> io::Result<Option<FileId>> {
    // Once its timestamps were queried, Linux updates the inode at the next write, which adds to the commit's fsync.
    #[cfg(target_os = "linux")]
    if let Ok(status) =
        rustix::fs::statx(rustix::fs::CWD, path, rustix::fs::AtFlags::empty(), rustix::fs::StatxFlags::INO)
    {
        let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
        return Ok(Some(FileId { device, inode: status.stx_ino }));
    }
    Ok(find_metadata(path)?.as_ref().map(FileId::from))
}

pub(super) struct WalFiles {
    /// SQLite takes no lock on the `-wal` file, so closing this releases none.
    wal: File,
    wal_id: FileId,
    wal_path: PathBuf,
    shm_id: Option<FileId>,
    pub(super) shm_path: PathBuf,
}

impl WalFiles {
    /// `None` if there is no `-wal` file beside `database_path`.
    pub(super) fn open(database_path: &Path) -> io::Result<Option<Self>> {
        let [wal_path, shm_path] = ["-wal", "-shm"].map(|suffix| {
            let mut path = database_path.as_os_str().to_owned();
            path.push(suffix);
            PathBuf::from(path)
        });
        let shm_id = find_file_id(&shm_path)?;
        let Some(wal) = ignore_not_found(File::open(&wal_path))? else { return Ok(None) };
        Ok(Some(Self { wal_id: FileId::from(&wal.metadata()?), wal, wal_path, shm_id, shm_path }))
    }

    pub(super) fn has_shm(&self) -> bool {
        self.shm_id.is_some()
    }

    pub(super) fn are_at_paths(&self) -> io::Result<bool> {
        Ok(find_file_id(&self.wal_path)? == Some(self.wal_id) && find_file_id(&self.shm_path)? == self.shm_id)
    }

    pub(super) fn is_any_wal_at_path(&self) -> io::Result<bool> {
        self.wal_path.try_exists()
    }

    /// Unlinks each of the two files if it is still at its path.
    pub(super) fn remove(&self) -> io::Result<()> {
        // Without the lock, another store could remove both and create new ones between a comparison and its unlink.
        self.wal.lock()?;
        // The `-wal` file goes last, because a store that is opening waits for its removal.
        let result = remove_if_same(&self.shm_path, self.shm_id)
            .and_then(|()| remove_if_same(&self.wal_path, Some(self.wal_id)));
        self.wal.unlock()?;
        result
    }

    /// Records the inode of the database in an extended attribute of the WAL, if the file system has those.
    pub(super) fn record_owner(&self, database_id: FileId) {
        if self.get_owner_inode() != Some(database_id.inode) {
            owner_attribute::write(&self.wal, [self.wal_id.inode, database_id.inode]);
        }
    }

    /// Whether a store recorded that this WAL belongs to a database file other than `database_id`.
    pub(super) fn has_other_owner(&self, database_id: FileId) -> bool {
        self.get_owner_inode().is_some_and(|inode| inode != database_id.inode)
    }

    fn get_owner_inode(&self) -> Option<u64> {
        let [wal_inode, database_inode] = owner_attribute::read(&self.wal)?;
        // Otherwise `cp -a` or the like copied the attribute, and the database with it has a new inode too.
        (wal_inode == self.wal_id.inode).then_some(database_inode)
    }
}

fn remove_if_same(path: &Path, expected_id: Option<FileId>) -> io::Result<()> {
    if expected_id.is_some() && find_file_id(path)? == expected_id {
        ignore_not_found(fs::remove_file(path))?;
    }
    Ok(())
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
mod owner_attribute {
    use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
    use std::fs::File;

    const NAME: &str = "user.sendoff.inodes";

    pub(super) fn read(file: &File) -> Option<[u64; 2]> {
        let mut value = [[0; 8]; 2];
        (fgetxattr(file, NAME, value.as_flattened_mut()) == Ok(16)).then(|| value.map(u64::from_le_bytes))
    }

    pub(super) fn write(file: &File, inodes: [u64; 2]) {
        let _ = fsetxattr(file, NAME, inodes.map(u64::to_le_bytes).as_flattened(), XattrFlags::empty());
    }
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
mod owner_attribute {
    pub(super) fn read(_file: &std::fs::File) -> Option<[u64; 2]> {
        None
    }

    pub(super) fn write(_file: &std::fs::File, _inodes: [u64; 2]) {}
}
