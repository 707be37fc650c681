//! Keeping writers apart where `flock` covers one host only, as with Lustre's `localflock` and NFS's
//! `nolock`.
//!
//! A writer that has the lock also makes a file that names its process, and removes it afterwards.
//! Making a file is exclusive across hosts on every file system. The next writer takes over a file
//! that was left only if it knows that the process has ended.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::error::shown;
use crate::{Error, Result};

pub(super) const CLAIM: &str = "hostgather.writer";
/// How long a writer may change no file before those who wait for it give up.
const MOST_QUIET: Duration = Duration::from_secs(60);
/// How long a claim may stay empty, as it is between being made and being written.
const MOST_EMPTY: Duration = Duration::from_secs(1);
const LOCAL_LOCKS: [&str; 4] = ["localflock", "nolock", "local_lock=flock", "local_lock=all"];

/// The file that marks this process as the store's writer. It is removed on drop.
pub(super) struct Claim {
    path: PathBuf,
    pub follows_dead_writer: bool,
}

impl Claim {
    /// `pause` is called between tries, and may end the wait.
    pub(super) fn wait_for(directory: &Path, pause: impl Fn() -> Result<()>) -> Result<Self> {
        let (path, own) = (directory.join(CLAIM), Writer::this_process(directory));
        let (mut seen, mut since, mut follows_dead_writer) = (None, Instant::now(), false);
        loop {
            match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                // A disk that is too full for a claim must still allow a deletion.
                made => {
                    let _ = made.and_then(|mut file| file.write_all(own.to_text().as_bytes()));
                    return Ok(Self { path, follows_dead_writer });
                }
            }
            let activity = last_change(directory);
            if seen != activity {
                (seen, since) = (activity, Instant::now());
            }
            let holder = fs::read_to_string(&path).ok().and_then(|text| Writer::parse(&text));
            let has_ended = match &holder {
                Some(holder) => holder.has_ended(&own, || locks_are_local(directory)),
                None => since.elapsed() > MOST_EMPTY,
            };
            if has_ended {
                follows_dead_writer = true;
                match fs::remove_file(&path) {
                    Err(error) if error.kind() != ErrorKind::NotFound => {
                        return Err(Error::at("remove", &path, error));
                    }
                    _ => continue,
                }
            }
            if let Some(Writer { host, pid, .. }) = holder.filter(|_| since.elapsed() > MOST_QUIET)
            {
                let reason = format!(
                    "process {pid} on {host:?} began a change and has been silent for a minute; \
                     if it has ended, delete {}",
                    shown(&path)
                );
                return Err(Error::at("lock the store", directory, std::io::Error::other(reason)));
            }
            pause()?;
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[derive(Clone)]
struct Writer {
    /// The directory's inode, which differs in a copy of the store.
    directory: u64,
    /// The kernel's boot id, which all containers of a host share, as they share its locks.
    boot: String,
    pid: u32,
    /// Tells the process from a later one with its pid.
    started: u64,
    host: String,
}

impl Writer {
    fn this_process(directory: &Path) -> Self {
        let kernels = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}"));
        let [boot, host] = ["random/boot_id", "hostname"]
            .map(|name| kernels(name).unwrap_or_default().trim().into());
        let (directory, pid) =
            (directory.metadata().map_or(0, |own| own.ino()), std::process::id());
        Self { directory, boot, pid, started: start_of(pid).unwrap_or(0), host }
    }

    fn to_text(&self) -> String {
        let Self { directory, boot, pid, started, host } = self;
        format!("{directory} {boot} {pid} {started} {host}\n")
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.strip_suffix('\n')?.splitn(5, ' ');
        Some(Self {
            directory: fields.next()?.parse().ok()?,
            boot: fields.next()?.into(),
            pid: fields.next()?.parse().ok()?,
            started: fields.next()?.parse().ok()?,
            host: fields.next()?.into(),
        })
    }

    /// Whether this writer is known to be gone, given that `own` has the store's lock.
    fn has_ended(&self, own: &Self, locks_are_local: impl Fn() -> bool) -> bool {
        match self.boot == own.boot {
            true => self.directory != own.directory || start_of(self.pid) != Some(self.started),
            false => !locks_are_local(),
        }
    }
}

/// When a process started, in clock ticks, unless it has ended.
fn start_of(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = status.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    fields.nth(18)?.parse().ok()
}

fn last_change(directory: &Path) -> Option<SystemTime> {
    let files = fs::read_dir(directory).ok()?.flatten();
    files.filter_map(|file| file.metadata().ok()?.modified().ok()).max()
}

fn locks_are_local(directory: &Path) -> bool {
    let device = directory.metadata().map_or(0, |directory| directory.dev());
    let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
    has_local_locks(&String::from_utf8_lossy(&mounts), &device)
}

/// FUSE counts too, since its locks stay on one host unless its server passes them on.
fn has_local_locks(mounts: &str, device: &str) -> bool {
    let own = mounts.lines().filter(|mount| mount.split(' ').nth(2) == Some(device));
    own.filter_map(|mount| Some(mount.split_once(" - ")?.1)).any(|file_system| {
        file_system.starts_with("fuse")
            || file_system.split([' ', ',']).any(|option| LOCAL_LOCKS.contains(&option))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_on_another_host_has_ended_only_if_the_lock_shows_it() {
        let own = Writer::this_process(Path::new("."));
        let same = Writer::parse(&own.to_text()).unwrap();
        assert!(!same.has_ended(&own, || false));
        assert!(Writer { started: own.started + 1, ..same.clone() }.has_ended(&own, || true));
        let remote = Writer { boot: "another".into(), ..same };
        assert!(remote.has_ended(&own, || false) && !remote.has_ended(&own, || true));
    }

    #[test]
    fn the_options_of_a_mount_say_whether_its_locks_are_local() {
        let mounts = "1 0 0:40 / /a rw - nfs a:/ rw,vers=3,nolock,local_lock=all\n\
                      2 0 0:41 / /b rw shared:7 - nfs4 b:/ rw,local_lock=none\n\
                      3 0 0:42 / /c rw - lustre c@tcp:/c rw,localflock,lazystatfs\n\
                      4 0 0:43 / /nolock rw - lustre d@tcp:/d rw,flock\n";
        let local = ["0:40", "0:41", "0:42", "0:43"].map(|device| has_local_locks(mounts, device));
        assert_eq!(local, [true, false, true, false]);
    }
}
