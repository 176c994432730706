//! Binding again after a fork, as a daemon does: the child drops the listener that it inherited, and
//! binds the same address while its parent is still on its way out.

use std::time::{Duration, Instant};

use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;

/// A process closes its descriptors only after it has freed its memory, which takes about a tenth of a
/// second for each GiB.
const PARENT_EXIT: Duration = Duration::from_secs(3);
/// No descriptor tells when an address is free.
const RETRY_PERIOD: Duration = Duration::from_millis(5);

/// The addresses of the inherited listeners that this process has dropped, and when it did.
static DROPPED: PerProcess<Vec<(Address, Instant)>> = PerProcess::new();

pub(crate) fn note_dropped(address: &Address) {
    lock(DROPPED.get()).push((address.clone(), Instant::now()));
}

/// Calls `bind`. If the address was an inherited listener's, it gives the parent time to let go of it.
pub(crate) fn bind_after_parent(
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
            Some(dropped) if dropped.elapsed() < PARENT_EXIT => std::thread::sleep(RETRY_PERIOD),
            Some(_) => {
                let advice = "the parent process may still listen there";
                return Err(error.explained(ErrorKind::InUse, advice));
            }
        }
    }
}

fn dropped_at(address: &Address) -> Option<Instant> {
    // A host can be spelled in many ways, so the port decides.
    let is_same = |other: &Address| match address.port() {
        Some(port) => other.backend() == address.backend() && other.port() == Some(port),
        None => other == address,
    };
    lock(DROPPED.get()).iter().rfind(|(other, _)| is_same(other)).map(|(_, time)| *time)
}
