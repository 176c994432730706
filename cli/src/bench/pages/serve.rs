//! The listener's part of `--only pages`: it grants an arena, and checks what the client has written.

use std::sync::atomic::{AtomicUsize, Ordering};

use ringway::rma::{Access, Endpoint, Grant, Region};
use ringway::{Connection, ErrorKind};

use super::pattern::Pattern;
use super::protocol::{GRANT_NAME, PageRequest, encode_number, parse_number};
use crate::bench::options::MAX_SIZE;
use crate::bench::protocol::peer_closed;
use crate::exit::{Failure, Result, Status};
use crate::text::bytes;

/// Bounds the arenas of all clients together. It has room for the largest arena beside one that is
/// still being freed.
const MAX_TOTAL_BYTES: usize = 2 * MAX_SIZE;

/// Serves one client until it closes. Returns how many written pages it has checked.
pub(crate) fn serve_client(conn: Connection) -> Result<u64> {
    let malformed = || Failure::new(Status::Lost, "the client sent a malformed notice");
    let endpoint = Endpoint::new(conn).map_err(ringway::Error::from)?;
    let notice = endpoint.recv_notice()?.ok_or_else(peer_closed)?;
    let size = parse_number(&notice).ok_or_else(malformed)?;
    let arena = match GrantedArena::new(&endpoint, size) {
        Ok(arena) => arena,
        Err(failure) => {
            endpoint.notify(failure.to_string().as_bytes())?;
            return Err(failure);
        }
    };
    let check_writes = || -> Result<u64> {
        endpoint.notify(&[])?;
        let mut checked = 0;
        while let Some(notice) = endpoint.recv_notice()? {
            let request = PageRequest::parse(&notice, size).ok_or_else(malformed)?;
            let wrong = Pattern::Client.count_wrong(&arena.region, &request)?;
            endpoint.notify(&encode_number(wrong))?;
            checked += request.sources.len() as u64;
        }
        Ok(checked)
    };
    let checked = check_writes();
    // The arena stays allocated until the revocation has completed, and so must its reservation.
    arena.grant.revoke()?;
    checked
}

struct GrantedArena {
    grant: Grant,
    region: Region,
    _reservation: Reservation,
}

impl GrantedArena {
    fn new(endpoint: &Endpoint, size: usize) -> Result<Self> {
        let reservation = Reservation::new(size)?;
        let region = Region::new(size)?;
        Pattern::Listener.fill(&region)?;
        let grant = match endpoint.grant(GRANT_NAME, &region, 0..size, Access::ReadWrite) {
            // RDMA's send/receive mode allows only reads.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                endpoint.grant(GRANT_NAME, &region, 0..size, Access::Read)?
            }
            result => result?,
        };
        Ok(Self { grant, region, _reservation: reservation })
    }
}

/// The sum of all live [`Reservation`]s. Every access is relaxed, since it guards no other data.
static RESERVED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// One arena's share of [`MAX_TOTAL_BYTES`].
struct Reservation(usize);

impl Reservation {
    fn new(size: usize) -> Result<Self> {
        let add = |reserved: usize| {
            (size <= MAX_SIZE && reserved + size <= MAX_TOTAL_BYTES).then(|| reserved + size)
        };
        if RESERVED_BYTES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok() {
            return Ok(Self(size));
        }
        let (each, total) = (bytes(MAX_SIZE as u64), bytes(MAX_TOTAL_BYTES as u64));
        let text = format!("arenas are limited to {each} each, and to {total} for all clients");
        Err(Failure::new(Status::Unavailable, text))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_are_limited_one_by_one_and_together() {
        assert!(Reservation::new(MAX_SIZE + 1).is_err());
        assert!(Reservation::new(usize::MAX).is_err());
        let _first = Reservation::new(MAX_SIZE).unwrap();
        let second = Reservation::new(MAX_SIZE).unwrap();
        assert!(Reservation::new(1).is_err());
        drop(second);
        assert!(Reservation::new(MAX_SIZE).is_ok());
    }
}
