//! Binding again after a fork, as a daemon does: the child drops the listener that it inherited, and
//! binds the same address while its parent is still on its way out.

use std::time::{Duration, Instant};

use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;

/// A process closes its file descriptors only after it has freed its memory, which takes about a tenth of a
/// second for each GiB.
const PARENT_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// No event tells when an address is free, so binding is tried again this often.
const RETRY_PERIOD: Duration = Duration::from_millis(5);

/// An inherited listener that this process has dropped.
struct DroppedListener {
    address: Address,
    dropped_at: Instant,
}

static DROPPED: PerProcess<Vec<DroppedListener>> = PerProcess::new();

pub(super) fn record_dropped(address: &Address) {
    lock(DROPPED.get())
        .push(DroppedListener { address: address.clone(), dropped_at: Instant::now() });
}

/// Calls `bind`. If `address` is in use and was an inherited listener's, tries again until the
/// parent has had time to exit.
pub(super) fn bind_after_parent(
    address: &Address,
    mut bind: impl FnMut() -> Result<Address>,
) -> Result<Address> {
    loop {
        let error = match bind() {
            Err(error) if error.kind() == ErrorKind::InUse => error,
            bound => return bound,
        };
        match dropped_at(address) {
            None => return Err(error),
            Some(dropped) if dropped.elapsed() < PARENT_EXIT_TIMEOUT => {
                std::thread::sleep(RETRY_PERIOD)
            }
            Some(_) => {
                let advice = "the parent process may still listen there";
                return Err(error.with_advice(ErrorKind::InUse, advice));
            }
        }
    }
}

/// When this process last dropped an inherited listener at `address`.
fn dropped_at(address: &Address) -> Option<Instant> {
    // A host can be spelled in many ways, so the port decides.
    let is_same = |other: &Address| match address.port() {
        Some(port) => other.backend() == address.backend() && other.port() == Some(port),
        None => other == address,
    };
    lock(DROPPED.get())
        .iter()
        .rfind(|listener| is_same(&listener.address))
        .map(|listener| listener.dropped_at)
}
