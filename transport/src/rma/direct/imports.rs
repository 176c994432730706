//! The files of a shared-memory peer's regions that are mapped here.
//!
//! Files are numbered in the order in which they come over the peer's region socket. While memory or file
//! descriptors are short they wait there, and only the calls that need them fail.
//!
//! Invariant: the socket is closed only when this is dropped, which the owner does when no copy is under way.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::backend::ShmPort;
use crate::error::{Error, Result};
use crate::pool::retry_on_memory_shortage;
use crate::sys::linux::mapping::{Mapping, is_sparse};
use crate::sys::linux::poll::{HUNG_UP, is_ready};
use crate::sys::linux::unix::{PeerFd, UnixSocket};
use crate::sys::region::PeerRegion;
use crate::wire::one_sided::{MAX_FILE_BYTES, MAX_FILES};

pub(in crate::rma) struct Imports {
    socket: Option<UnixSocket>,
    /// How many files have been announced, and how many of them have been taken from the socket.
    announced: u64,
    received: u64,
    /// The files that have been announced and not retired.
    files: HashMap<u64, File>,
    /// How many retired files are still in the socket.
    retired_in_socket: usize,
    mapped_bytes: usize,
    is_untrusted: bool,
}

struct File {
    is_writable: bool,
    state: FileState,
}

enum FileState {
    InSocket,
    /// There has been no room to map it.
    Open(PeerFd),
    Mapped(Arc<PeerRegion>),
}

impl Imports {
    pub(super) fn new(is_untrusted: bool) -> Self {
        Self {
            socket: None,
            announced: 0,
            received: 0,
            files: HashMap::new(),
            retired_in_socket: 0,
            mapped_bytes: 0,
            is_untrusted,
        }
    }

    /// A grant has named the file `number`. A new file is announced in that way.
    pub(in crate::rma) fn handle_grant(&mut self, number: u64, is_writable: bool) -> Result<()> {
        if number == self.announced {
            if self.files.len() == MAX_FILES || self.retired_in_socket >= MAX_FILES {
                return Err(Error::protocol(format_args!("more than {MAX_FILES} regions")));
            }
            self.announced += 1;
            self.files.insert(number, File { is_writable, state: FileState::InSocket });
        }
        match self.files.get(&number) {
            Some(file) if file.is_writable == is_writable => Ok(()),
            _ => Err(Error::protocol("a grant without its memory")),
        }
    }

    pub(in crate::rma) fn handle_retire(&mut self, number: u64) -> Result<()> {
        match self.files.remove(&number).map(|file| file.state) {
            Some(FileState::InSocket) => self.retired_in_socket += 1,
            Some(FileState::Open(_)) => {}
            Some(FileState::Mapped(region)) => self.mapped_bytes -= region.len(),
            None => return Err(Error::protocol("the end of a region that it has not granted")),
        }
        Ok(())
    }

    pub(super) fn has_announced(&self) -> bool {
        self.announced > 0
    }

    /// The peer's region socket, which it has passed before it announced its first file.
    pub(super) fn socket(&mut self, port: &ShmPort) -> Result<&UnixSocket> {
        match &mut self.socket {
            Some(socket) => Ok(socket),
            none => Ok(none.insert(port.take_region_socket()?)),
        }
    }

    /// Maps a file that a grant has named, unless it is mapped. After `ResourceLimit` the call can be repeated.
    pub(in crate::rma) fn map(&mut self, port: &ShmPort, number: u64) -> Result<Arc<PeerRegion>> {
        while self.received <= number {
            let fd = port.receive(self.socket(port)?)?;
            match self.files.get_mut(&self.received) {
                Some(file) => file.state = FileState::Open(fd),
                None => self.retired_in_socket -= 1,
            }
            self.received += 1;
        }
        let file = self.files.get_mut(&number);
        let file = file.ok_or_else(|| Error::protocol("a grant without its memory"))?;
        let fd = match &file.state {
            FileState::Mapped(region) => return Ok(region.clone()),
            FileState::Open(fd) => fd.as_fd(),
            FileState::InSocket => unreachable!("received above"),
        };
        let max_len = MAX_FILE_BYTES - self.mapped_bytes;
        let mapping =
            retry_on_memory_shortage(|| Mapping::of_peer_region(fd, max_len, file.is_writable))?;
        let region = PeerRegion::new(mapping);
        // Whoever touches a hole first pays for its memory.
        match (is_sparse(fd)?, self.is_untrusted) {
            (true, true) => return Err(Error::protocol("shared memory that it has not allocated")),
            (false, false) => region.populate_in_background(),
            _ => {}
        }
        self.mapped_bytes += region.len();
        file.state = FileState::Mapped(region.clone());
        Ok(region)
    }

    /// Whether the peer has ended or aborted. The connection's input reports that a moment later.
    pub(in crate::rma) fn has_peer_hung_up(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| is_ready(socket, HUNG_UP))
    }
}
