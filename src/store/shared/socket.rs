//! Unix sockets that a forked child does not inherit, so that they close when their process dies.
#![allow(unsafe_code)]

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::os::fork::{ForkPause, Unforked};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// No call on it blocks.
pub(super) struct Socket(Unforked<OwnedFd>);

/// What one process says to another that has connected.
pub(super) enum Message<Memory, Listener> {
    StillLoading,
    /// The finished table, and the socket on which to admit others to it.
    Table(Memory, Listener),
}

const STILL_LOADING: u8 = b'w';
const TABLE: u8 = b't';

impl Socket {
    /// Fails with `AddrInUse` while any process has the name. Nothing is left when none does.
    pub(super) fn listen(name: &str) -> io::Result<Self> {
        let socket = Self::unbound()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub(super) fn connect(name: &str) -> io::Result<Self> {
        let socket = Self::unbound()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    pub(super) fn accept(&self) -> io::Result<Self> {
        let pause = ForkPause::begin();
        Ok(Self(pause.list(net::accept_with(self, FLAGS)?)))
    }

    fn unbound() -> io::Result<Self> {
        let pause = ForkPause::begin();
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok(Self(pause.list(socket)))
    }

    /// Whether the kernel says that the other end is this user's.
    pub(super) fn peer_is_this_user(&self) -> bool {
        // Not rustix's call, whose type cannot hold the pid 0 of a peer in another namespace.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, out) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `out` has room for `len` bytes, and any bytes are a valid `ucred`.
        let status =
            unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
        status == 0 && peer.uid == this_user()
    }

    pub(super) fn send(&self, message: Message<BorrowedFd<'_>, &Self>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let descriptors;
        let mut control = SendAncillaryBuffer::new(&mut space);
        let kind = match message {
            Message::StillLoading => STILL_LOADING,
            Message::Table(memory, listener) => {
                descriptors = [memory, listener.as_fd()];
                control.push(SendAncillaryMessage::ScmRights(&descriptors));
                TABLE
            }
        };
        net::sendmsg(self, &[IoSlice::new(&[kind])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next message, if one has come. Fails with `ConnectionReset` if none ever will.
    pub(super) fn receive(&self) -> io::Result<Option<Message<OwnedFd, Self>>> {
        let pause = ForkPause::begin();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let (mut control, mut kind) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let flags = RecvFlags::CMSG_CLOEXEC;
        match net::recvmsg(self, &mut [IoSliceMut::new(&mut kind)], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Ok(received) if received.bytes == 0 => return Err(Errno::CONNRESET.into()),
            outcome => outcome?,
        };
        let descriptors = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
            _ => Vec::new(),
        });
        match (kind, <[OwnedFd; 2]>::try_from(descriptors.collect::<Vec<_>>())) {
            ([STILL_LOADING], _) => Ok(Some(Message::StillLoading)),
            ([TABLE], Ok([memory, listener])) => {
                Ok(Some(Message::Table(memory, Self(pause.list(listener)))))
            }
            ([TABLE], Err(_)) => Err(io::Error::other("its descriptors were lost; see ulimit -n")),
            _ => Err(io::Error::other("its answer makes no sense")),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn this_user() -> libc::uid_t {
    rustix::process::geteuid().as_raw()
}

/// A user namespace shows each user that it does not map as the overflow user, usually 65534. If it
/// shows this process so too, [`Socket::peer_is_this_user`] would admit them all.
pub(super) fn strangers_look_like_this_user() -> bool {
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    let overflow = overflow.and_then(|user| user.trim().parse().ok()).unwrap_or(65534);
    // A kernel that has no user namespaces has no such file.
    let maps_everyone = || {
        fs::read_to_string("/proc/self/uid_map")
            .map_or(true, |map| map.split_whitespace().nth(2) == Some("4294967295"))
    };
    this_user() == overflow && !maps_everyone()
}

/// Waits until one of `sources` has something to read, or for `most`. It may return early.
pub(super) fn wait_for<const N: usize>(sources: [BorrowedFd<'_>; N], most: Option<Duration>) {
    let mut sources = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
    let most = most.and_then(|most| Timespec::try_from(most).ok());
    let _ = poll(&mut sources, most.as_ref());
}
