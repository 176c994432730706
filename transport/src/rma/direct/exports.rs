//! The files of our regions that a shared-memory peer has been passed. It keeps each mapped until the region is
//! freed, so a further grant passes nothing.
//!
//! Invariant: we shut our region socket down only for writing, so it shows a full hang-up exactly when the
//! peer has closed its end. The peer does that only once it copies no more.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

use crate::backend::{Parking, ShmPort};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{Exporter, retry_on_fd_shortage};
use crate::rma::region::{Access, Region};
use crate::sys::linux::poll::{EventFd, is_ready};
use crate::sys::linux::unix::UnixSocket;
use crate::sys::lock;
use crate::sys::region::reopen_read_only;
use crate::wire::one_sided::{MAX_FILE_BYTES, MAX_FILES};

/// The ids of the regions that have been freed. That can happen under the endpoint's lock, so this has its own.
struct Freed {
    ids: Mutex<Vec<u64>>,
    eventfd: Arc<EventFd>,
}

impl Exporter for Freed {
    fn retire(&self, id: u64) {
        lock(&self.ids).push(id);
        self.eventfd.raise();
    }
}

struct File {
    number: u64,
    len: usize,
}

pub(in crate::rma) struct Exports {
    /// Made for the first file.
    socket: Option<Arc<UnixSocket>>,
    /// By the region's id, and what the file was opened for.
    files: HashMap<(u64, Access), File>,
    bytes: usize,
    next_number: u64,
    freed: Arc<Freed>,
}

impl Exports {
    pub(super) fn new(eventfd: &Arc<EventFd>) -> Self {
        let freed = Arc::new(Freed { ids: Mutex::default(), eventfd: eventfd.clone() });
        Self { socket: None, files: HashMap::new(), bytes: 0, next_number: 0, freed }
    }

    /// The number under which the peer knows the region's file, or `None` if it has no file. If the number is
    /// new, the next grant record must have it. An error changes nothing that the peer will look at.
    pub(in crate::rma) fn export(
        &mut self,
        port: &ShmPort,
        region: &Region,
        access: Access,
    ) -> Result<Option<u64>> {
        let Some(file) = region.file() else { return Ok(None) };
        let key = (region.registrable().id(), access);
        if let Some(known) = self.files.get(&key) {
            return Ok(Some(known.number));
        }
        if self.files.len() == MAX_FILES || self.bytes + region.len() > MAX_FILE_BYTES {
            let text = format!(
                "a shared-memory peer maps at most {MAX_FILES} regions and {MAX_FILE_BYTES} bytes; \
                 drop regions that it was granted earlier, or grant parts of one"
            );
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => none.insert(Arc::new(port.open_region_socket()?)),
        };
        match access {
            Access::Read => port.pass(socket, retry_on_fd_shortage(|| reopen_read_only(file))?)?,
            Access::ReadWrite => port.pass(socket, file)?,
        }
        let freed: Weak<Freed> = Arc::downgrade(&self.freed);
        region.add_exporter(freed);
        let number = self.next_number;
        self.next_number += 1;
        self.bytes += region.len();
        self.files.insert(key, File { number, len: region.len() });
        Ok(Some(number))
    }

    /// Forgets the files of the regions that have been freed, and returns their numbers.
    pub(in crate::rma) fn take_freed(&mut self) -> Vec<u64> {
        let ids = std::mem::take(&mut *lock(&self.freed.ids));
        let keys = ids.into_iter().flat_map(|id| [(id, Access::Read), (id, Access::ReadWrite)]);
        let mut numbers = Vec::new();
        for file in keys.filter_map(|key| self.files.remove(&key)) {
            self.bytes -= file.len;
            numbers.push(file.number);
        }
        numbers
    }

    /// Tells the peer to copy no more.
    pub(in crate::rma) fn shut_down(&self) {
        if let Some(socket) = &self.socket {
            // This fails only if the peer is gone already.
            let _ = shutdown(socket, Shutdown::Write);
        }
    }

    /// Whether the peer can no longer be in the middle of a copy.
    pub(in crate::rma) fn is_peer_detached(&self) -> bool {
        self.socket.as_ref().is_none_or(|socket| is_ready(socket, PollFlags::empty()))
    }

    /// Has `parking` woken once `is_peer_detached` holds.
    pub(in crate::rma) fn park(&self, parking: &mut Parking<'_>) {
        if let Some(socket) = &self.socket {
            parking.fds.add(socket.clone(), PollFlags::empty());
        }
    }
}
