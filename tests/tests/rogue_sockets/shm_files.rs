//! The sockets and memfds of a raw shared-memory peer. The fuzz target `shm` uses this file too.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};

/// Where a ring starts in its file.
pub(crate) const RING_START: usize = 8;
pub(crate) const RING_FILE: usize = RING_START + 4096;
pub(crate) const WORDS_FILE: usize = 2048;
/// The words that a client writes about the listener's messages.
pub(crate) const CURSOR: u64 = 1024 + 256;
pub(crate) const RECEIVED: u64 = 1024 + 384;
pub(crate) const RELEASED: u64 = 1024 + 392;
pub(crate) const NEW_CHUNK: u32 = 1 << 8;

pub(crate) const FIXED: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
pub(crate) const SEALED: SealFlags = FIXED.union(SealFlags::FUTURE_WRITE);

pub(crate) fn socket_name(address: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(address.replace("shm://", "ringway/")).unwrap()
}

pub(crate) fn dial(address: &str) -> UnixStream {
    UnixStream::connect_addr(&socket_name(address)).unwrap()
}

pub(crate) fn unsealed(len: usize) -> File {
    let file = fs::memfd_create("rogue", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, len as u64).unwrap();
    file.into()
}

pub(crate) fn sealed(file: File, seals: SealFlags) -> OwnedFd {
    fs::fcntl_add_seals(&file, seals).unwrap();
    file.into()
}

pub(crate) fn memory(len: usize, seals: SealFlags) -> OwnedFd {
    sealed(unsealed(len), seals)
}

/// A ring that holds `frames` from the start.
pub(crate) fn ring_with(frames: &[u8]) -> OwnedFd {
    let file = unsealed(RING_FILE);
    file.write_all_at(frames, RING_START as u64).unwrap();
    sealed(file, SEALED)
}

pub(crate) fn pipe() -> OwnedFd {
    std::io::pipe().unwrap().0.into()
}

pub(crate) fn pass(socket: &UnixStream, bytes: &[u8], files: &[OwnedFd]) {
    try_pass(socket, bytes, files).unwrap();
}

pub(crate) fn try_pass(
    socket: &UnixStream,
    bytes: &[u8],
    files: &[OwnedFd],
) -> rustix::io::Result<usize> {
    let files = Vec::from_iter(files.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
}

/// Reads `len` bytes, and gives the files that came with them.
pub(crate) fn take(socket: impl AsFd, len: usize) -> Vec<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let (mut control, mut bytes) = (net::RecvAncillaryBuffer::new(&mut space), vec![0; len]);
    let bytes = &mut [IoSliceMut::new(&mut bytes)];
    assert_eq!(
        net::recvmsg(socket, bytes, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes,
        len
    );
    let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { panic!() };
    files.map(File::from).collect()
}

/// A file's words, mapped for as long as this lives.
#[derive(Debug)]
pub(crate) struct Mapped(*mut AtomicU64, usize);

pub(crate) fn map(file: &File, len: usize) -> rustix::io::Result<Mapped> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
    start.map(|start| Mapped(start.cast(), len))
}

impl Mapped {
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and this long, and any bits are a valid word.
        unsafe { std::slice::from_raw_parts(self.0, self.1 / 8) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { mm::munmap(self.0.cast(), self.1) }.unwrap();
    }
}
