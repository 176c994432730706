//! The sockets and memfds of a raw shared-memory peer. docs/protocol.md has the layout.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};

/// Where a ring starts in its file.
pub const RING_START: usize = 8;
/// The length of the file of the smallest ring.
pub const RING_FILE: usize = RING_START + 4096;
/// The length of the file of shared words, which both ends write.
pub const WORDS_FILE: usize = 2048;
/// The offset of the shared word that says how far the client has read the listener's ring.
pub const CURSOR: u64 = 1024 + 256;
/// The offset of the shared word that counts the descriptors that the client has received.
pub const RECEIVED: u64 = 1024 + 384;
/// The offset of the shared word in which the client flips a bit for each buffer that it releases.
pub const RELEASED: u64 = 1024 + 392;
/// The flag of a descriptor whose chunk's file comes over the socket.
pub const NEW_CHUNK: u32 = 1 << 8;

/// The seals of a file that cannot be resized.
pub const FIXED: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
/// The seals of a file that can be neither resized nor newly mapped for writing.
pub const SEALED: SealFlags = FIXED.union(SealFlags::FUTURE_WRITE);

fn socket_name(address: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(address.replace("shm://", "ringway/")).unwrap()
}

/// A raw listener, and its fresh `shm://` address.
pub fn listen_raw() -> (String, UnixListener) {
    let address = format!("shm://rogue-{}-{}", std::process::id(), fastrand::u64(..));
    let listener = UnixListener::bind_addr(&socket_name(&address)).unwrap();
    (address, listener)
}

/// A raw socket to the listener at an `shm://name` address.
pub fn connect_raw(address: &str) -> UnixStream {
    UnixStream::connect_addr(&socket_name(address)).unwrap()
}

/// A sparse memfd with no seals.
pub fn unsealed(len: usize) -> File {
    let file = fs::memfd_create("rogue", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, len as u64).unwrap();
    file.into()
}

/// Adds `seals` to `file`.
pub fn sealed(file: File, seals: SealFlags) -> OwnedFd {
    fs::fcntl_add_seals(&file, seals).unwrap();
    file.into()
}

/// A sparse memfd with `seals`.
pub fn memory(len: usize, seals: SealFlags) -> OwnedFd {
    sealed(unsealed(len), seals)
}

/// A ring that holds `frames` from the start.
pub fn ring_with(frames: &[u8]) -> OwnedFd {
    let file = unsealed(RING_FILE);
    file.write_all_at(frames, RING_START as u64).unwrap();
    sealed(file, SEALED)
}

/// The reading end of a pipe: a file that cannot be mapped.
pub fn pipe() -> OwnedFd {
    std::io::pipe().unwrap().0.into()
}

/// Sends `bytes`, with up to 16 `files` attached.
pub fn send_files(socket: &UnixStream, bytes: &[u8], files: &[OwnedFd]) {
    try_send_files(socket, bytes, files).unwrap();
}

/// Like [`send_files`], for a socket that may be full or closed.
pub fn try_send_files(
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

/// Reads `len` bytes, and returns the files that came with them.
pub fn recv_files(socket: impl AsFd, len: usize) -> Vec<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let mut bytes = vec![0; len];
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
pub struct Mapping {
    start: *mut AtomicU64,
    len: usize,
}

/// Maps the first `len` bytes of `file` for reading and writing.
pub fn map(file: &File, len: usize) -> rustix::io::Result<Mapping> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
    start.map(|start| Mapping { start: start.cast(), len })
}

impl Mapping {
    /// The mapping as 64-bit words.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and this long, and any bits are a valid word.
        unsafe { std::slice::from_raw_parts(self.start, self.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { mm::munmap(self.start.cast(), self.len) }.unwrap();
    }
}
