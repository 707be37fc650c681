//! One copy of a table for all of a user's processes.

use std::fs::{self, File};
use std::io::Read;
use std::ops::ControlFlow;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Once;
use std::thread::sleep;
use std::time::Duration;

use hostgather::{Backing, Device, Error, HostTensor, Progress, Residency, Route, UnifiedTensor};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use crate::Table;
use crate::peer::{Line, Peer};
use crate::support::process::isolated;
use crate::support::sim::simulated;
use crate::support::{assert_refused, bytes_of, on, skip, watch_warnings};

const IMPATIENT: &[(&str, &str)] =
    &[("HOSTGATHER_SHARED_TIMEOUT_MS", "1000"), ("HOSTGATHER_NUM_THREADS", "1")];
const LOADING: u64 = 1;
const WAITING: u64 = 2;

/// Tells physical copies apart.
fn copy_number(tensor: &UnifiedTensor) -> u64 {
    let (memory, _) = tensor.host().unwrap().shared_fd().unwrap();
    File::from(memory.try_clone_to_owned().unwrap()).metadata().unwrap().ino()
}

/// Opens the table, checks it, and says which copy it has.
fn read(
    table: &Table,
    line: &Line,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> UnifiedTensor {
    let options = table.options(Residency::Shared).progress(move |progress| {
        report(progress);
        ControlFlow::Continue(())
    });
    let tensor = hostgather::open(table.path(), &options).unwrap();
    table.check_all(&tensor);
    assert_eq!(tensor.info().backing, Backing::Shared);
    line.say(copy_number(&tensor));
    tensor
}

fn reader(table: &Table) -> Peer {
    Peer::start(|line| read(table, line, |_| {}))
}

/// A process that has begun to load the table, has called `then`, and goes on when told to.
fn stalled_loader(table: &Table, then: fn()) -> Peer {
    let loader = Peer::start(|line| {
        let own = line.try_clone();
        let once = Once::new();
        read(table, line, move |progress| {
            if progress.total > 0 {
                once.call_once(|| {
                    then();
                    own.say(LOADING);
                    own.hear();
                });
            }
        })
    });
    assert_eq!(loader.line.hear(), LOADING);
    loader
}

/// The address of the one rendezvous that this process holds.
fn own_rendezvous() -> String {
    let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    let own: Vec<_> = links.map(|link| link.display().to_string()).collect();
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let name = sockets.lines().find_map(|line| {
        let [.., inode, name] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        name.strip_prefix('@').filter(|_| own.contains(&format!("socket:[{inode}]")))
    });
    name.unwrap().into()
}

fn rendezvous_of(table: &Table) -> String {
    let _tensor = table.open(Residency::Shared);
    own_rendezvous()
}

#[track_caller]
fn assert_loads_privately(table: &Table, reason: &str) {
    let warnings = watch_warnings();
    let tensor = table.open(Residency::Shared);
    table.check_all(&tensor);
    assert_eq!((tensor.info().backing, tensor.info().writable), (Backing::Allocated, false));
    let warnings = warnings.lock().unwrap();
    assert!(matches!(&warnings[..], [only] if only.contains(reason)), "{warnings:?}");
}

#[test]
fn processes_that_start_together_get_one_copy_and_any_survivor_passes_it_on() {
    isolated(&[], || {
        let table = Table::new(5000, 400);
        let mut readers: Vec<_> = (0..4).map(|_| reader(&table)).collect();
        let copies: Vec<_> = readers.iter().map(|reader| reader.line.hear()).collect();
        assert_eq!(copies, [copies[0]; 4]);
        for _ in 0..2 {
            let latecomer = reader(&table);
            assert_eq!(latecomer.line.hear(), copies[0]);
            readers = vec![latecomer];
        }
        drop(readers);
        assert_ne!(copy_number(&table.open(Residency::Shared)), copies[0]);
    });
}

#[test]
fn closing_leaves_no_descriptor_and_no_mapping() {
    isolated(&[], || {
        let table = Table::new(10, 10);
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let tensors = [table.open(Residency::Shared), table.open(Residency::Shared)];
        assert_eq!(copy_number(&tensors[0]), copy_number(&tensors[1]));
        assert!(matches!(tensors[0].write(&[0], &[0u8; 10]), Err(Error::ReadOnly)));
        drop(tensors);
        assert_eq!(descriptors(), before);
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:hostgather"));
    });
}

#[test]
fn a_killed_loader_is_replaced_even_if_it_has_forked() {
    isolated(IMPATIENT, || {
        let table = Table::new(1000, 400);
        let loader = stalled_loader(&table, || {
            std::mem::forget(Peer::start(|_| {
                sleep(Duration::from_secs(5));
                // SAFETY: it ends this forked child without running the parent's exit handlers.
                unsafe { libc::_exit(0) }
            }));
        });
        let waiter = || {
            Peer::start(|line| {
                let (own, once) = (line.try_clone(), Once::new());
                read(&table, line, move |_| once.call_once(|| own.say(WAITING)))
            })
        };
        let waiters = [waiter(), waiter()];
        assert_eq!(waiters.each_ref().map(|waiter| waiter.line.hear()), [WAITING; 2]);
        sleep(Duration::from_millis(100));
        drop(loader);
        assert_eq!(waiters[0].line.hear(), waiters[1].line.hear());
    });
}

#[test]
fn a_slow_loader_is_awaited_past_the_timeout_but_the_wait_can_be_interrupted() {
    isolated(IMPATIENT, || {
        let table = Table::new(1000, 400);
        let loader = stalled_loader(&table, || {});
        let waiter = reader(&table);
        let started = std::time::Instant::now();
        let options = table.options(Residency::Shared).progress(move |_| match started.elapsed() {
            waited if waited.as_millis() < 1500 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        assert!(matches!(hostgather::open(table.path(), &options), Err(Error::Interrupted)));
        loader.line.say(0);
        assert_eq!(waiter.line.hear(), loader.line.hear());
    });
}

#[test]
fn a_forked_child_reads_and_drops_the_table_without_disturbing_its_parent() {
    isolated(&[], || {
        let table = Table::new(100, 100);
        let mut tensor = Some(table.open(Residency::Shared));
        let child = Peer::start(|line| {
            table.check_all(&tensor.take().unwrap());
            read(&table, line, |_| {})
        });
        assert_eq!(child.line.hear(), copy_number(&tensor.unwrap()));
    });
}

#[test]
fn a_changed_file_is_another_table_and_a_second_name_is_not() {
    let mut table = Table::new(100, 100);
    let link = tempfile::Builder::new().make(|link| std::os::unix::fs::symlink(table.path(), link));
    let old = table.open(Residency::Shared);
    let same = hostgather::open(link.unwrap().path(), &table.options(Residency::Shared)).unwrap();
    assert_eq!(copy_number(&old), copy_number(&same));

    let file = table.file.as_file();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0], Table::HEADER as u64).unwrap();
    file.set_modified(modified).unwrap();
    table.check_all(&old);
    table.bytes[0] = 0;
    table.check_all(&table.open(Residency::Shared));
}

#[test]
#[cfg(feature = "csv")]
fn decoded_tables_are_shared_by_their_files_and_their_options() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["1.csv", "2.csv"].map(|name| folder.path().join(name));
    paths.iter().for_each(|path| fs::write(path, "a,b\n1,2\n").unwrap());
    let open = |key| {
        let options = hostgather::OpenOptions::new().key(key).residency(Residency::Shared);
        hostgather::open_shards(&paths, &options).unwrap()
    };
    let values = |tensor: &UnifiedTensor| tensor.host().unwrap().to_vec::<i64>().unwrap();
    let (a, b) = (open("a"), open("b"));
    assert_eq!((values(&a), values(&b)), (vec![1, 1], vec![2, 2]));
    assert_eq!(copy_number(&a), copy_number(&open("a")));
    fs::write(&paths[1], "a,b\n3,4\n").unwrap();
    assert_eq!(values(&open("a")), [1, 3]);
}

#[test]
fn a_silent_rendezvous_ends_in_a_private_copy() {
    isolated(IMPATIENT, || {
        let table = Table::new(100, 100);
        let holder = reader(&table);
        holder.line.hear();
        holder.stop();
        assert_loads_privately(&table, "silent for 1000 ms");
    });
}

#[test]
fn a_taken_rendezvous_ends_in_a_private_copy() {
    isolated(IMPATIENT, || {
        let table = Table::new(100, 100);
        let address = SocketAddrUnix::new_abstract_name(rendezvous_of(&table).as_bytes()).unwrap();
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &address).unwrap();
        assert_loads_privately(&table, "taken for 1000 ms");
    });
}

#[test]
fn another_user_can_neither_attach_nor_plant_a_table() {
    // SAFETY: it takes no pointers, and is called only in forked children.
    let become_another_user = || unsafe { libc::setuid(54321) } == 0;
    isolated(&[], || {
        let table = Table::new(100, 100);
        let tensor = table.open(Residency::Shared);
        let address = SocketAddr::from_abstract_name(own_rendezvous()).unwrap();
        let answer = || UnixStream::connect_addr(&address).unwrap().read(&mut [0; 8]).unwrap();
        assert_eq!(answer(), 1);
        let stranger = Peer::start(|line| {
            line.say(become_another_user().into());
            line.say(answer() as u64);
            line.hear();
            let listener = UnixListener::bind_addr(&address).unwrap();
            line.say(0);
            listener
        });
        if stranger.line.hear() == 0 {
            return skip("needs the right to become another user");
        }
        assert_eq!(stranger.line.hear(), 0);
        drop(tensor);
        stranger.line.say(0);
        stranger.line.hear();
        assert_loads_privately(&table, "another user");
    });
}

#[test]
fn auto_shares_what_a_gpu_cannot_pin_in_place_and_the_gpu_reads_that_directly() {
    for (profile, backing) in [("pcie", Backing::Shared), ("pcie-readonly", Backing::Mapped)] {
        simulated(&format!("profile={profile}"), || {
            let table = Table::new(300, 400);
            let other = reader(&table);
            let copy = other.line.hear();
            for (residency, backing) in
                [(Residency::Auto, backing), (Residency::Shared, Backing::Shared)]
            {
                let gpu = Device::cuda(1);
                let options = table.options(residency).device(gpu);
                let tensor = hostgather::open(table.path(), &options).unwrap();
                let info = tensor.info();
                assert_eq!((info.backing, info.mappings[0].route), (backing, Route::Direct));
                assert_eq!(copy_number(&tensor) == copy, backing == Backing::Shared);
                let rows = tensor.gather(&on(gpu, &[299i64, 0])).unwrap();
                assert_eq!(bytes_of(&rows), table.rows(&[299, 0]));
            }
        });
    }
}

#[test]
fn a_table_that_is_handed_over_by_descriptor_can_still_be_pinned() {
    simulated("profile=pcie", || {
        let table = Table::new(300, 400);
        let shared = table.open(Residency::Shared);
        let (memory, offset) = shared.host().unwrap().shared_fd().unwrap();
        let memory = memory.try_clone_to_owned().unwrap().into();
        let handed = HostTensor::map_file(memory, offset, shared.layout().clone(), false).unwrap();
        let info = UnifiedTensor::new(handed, Device::cuda(0)).unwrap().info();
        assert_eq!((info.writable, info.mappings[0].route), (false, Route::Direct));
    });
}

#[test]
fn an_empty_table_is_shared_and_a_writable_one_is_refused() {
    let table = Table::new(0, 8);
    assert!([table.open(Residency::Shared), table.open(Residency::Shared)][1].is_empty());
    let options = table.options(Residency::Shared).writable(true);
    assert_refused(hostgather::open(table.path(), &options), "needs residency \"map\"");
}
