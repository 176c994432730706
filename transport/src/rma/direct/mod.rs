//! Reaching a region with no thread of its owner: by mapping its file on shared memory, or by its key on RDMA.

mod exports;
mod imports;

use std::sync::Arc;

use self::exports::Exports;
use self::imports::Imports;
use super::region::{Access, Region};
use crate::backend::{Parking, RdmaPort, ShmPort};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::MrRef;
use crate::sys::linux::poll::EventFd;
use crate::sys::region::PeerRegion;
use crate::wire::one_sided::Path;

pub(super) enum Direct {
    /// Every grant is served.
    None,
    Files(Box<Files>),
    Verbs(RdmaPort),
}

pub(super) struct Files {
    pub(super) port: ShmPort,
    pub(super) exports: Exports,
    pub(super) imports: Imports,
    /// The peer gets no file, so that it can reach nothing but its grants.
    is_untrusted: bool,
}

impl Direct {
    /// `eventfd` is raised when a region that the peer has mapped is freed.
    pub(super) fn files(port: ShmPort, is_untrusted: bool, eventfd: &Arc<EventFd>) -> Self {
        let exports = Exports::new(eventfd);
        let imports = Imports::new(is_untrusted);
        Self::Files(Box::new(Files { port, exports, imports, is_untrusted }))
    }

    /// How the peer is to reach `region`, which has the registration `mr` on RDMA. The next grant record must
    /// have the result.
    pub(super) fn export(
        &mut self,
        region: &Region,
        access: Access,
        mr: Option<&MrRef>,
    ) -> Result<Path> {
        match (self, mr) {
            (Self::Files(files), _) if !files.is_untrusted => {
                let number = files.exports.export(&files.port, region, access)?;
                Ok(number.map_or(Path::Served, Path::File))
            }
            (Self::Verbs(_), Some(mr)) => {
                let address = region.memory().pages().address();
                Ok(Path::Key { address, key: mr.keys().remote.0 })
            }
            _ => Ok(Path::Served),
        }
    }

    /// Checks the path of a grant that has just arrived.
    pub(super) fn handle_grant(&mut self, path: Path, is_writable: bool) -> Result<()> {
        match (self, path) {
            (Self::Files(files), Path::File(number)) => {
                files.imports.handle_grant(number, is_writable)
            }
            (_, Path::Served) | (Self::Verbs(_), Path::Key { .. }) => Ok(()),
            _ => Err(Error::protocol("a grant for another back end")),
        }
    }

    /// The peer's region, if `path` is a file's. It has `len` bytes or more. After `ResourceLimit` the call
    /// can be repeated, and any other error is the peer's.
    pub(super) fn map(&mut self, path: Path, len: usize) -> Result<Option<Arc<PeerRegion>>> {
        let (Self::Files(files), Path::File(number)) = (self, path) else { return Ok(None) };
        let region = files.imports.map(&files.port, number)?;
        if region.len() < len {
            return Err(Error::protocol("a grant outside its memory"));
        }
        Ok(Some(region))
    }

    /// Whether the peer's region socket waits for a free file descriptor. Until it has one, the connection's
    /// socket stays readable.
    pub(super) fn is_short_of_fds(&mut self) -> bool {
        let Self::Files(files) = self else { return false };
        files.imports.has_announced()
            && files
                .imports
                .socket(&files.port)
                .is_err_and(|error| error.kind() == ErrorKind::ResourceLimit)
    }

    /// The connection has failed. This end copies and posts no more, and tells the peer to stop too.
    pub(super) fn detach(self) -> Detaching {
        match self {
            Self::None => Detaching::Done,
            Self::Files(files) => {
                files.exports.shut_down();
                Detaching::Peer(files.exports)
            }
            Self::Verbs(port) => Detaching::QueuePair(port),
        }
    }
}

/// What may still touch our regions after the connection has failed.
pub(super) enum Detaching {
    /// A shared-memory peer, which may be stopped in the middle of a copy.
    Peer(Exports),
    /// The device, until the background thread has destroyed the queue pair.
    QueuePair(RdmaPort),
    Done,
}

impl Detaching {
    pub(super) fn is_done(&self) -> bool {
        match self {
            Self::Peer(exports) => exports.is_peer_detached(),
            Self::QueuePair(port) => port.chains.is_qp_destroyed(),
            Self::Done => true,
        }
    }

    /// Has `parking` woken once `is_done` holds. Returns false if nothing reports that.
    pub(super) fn park(&self, parking: &mut Parking<'_>) -> bool {
        if let Self::Peer(exports) = self {
            exports.park(parking);
        }
        !matches!(self, Self::QueuePair(_))
    }
}
