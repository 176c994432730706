//! What a connection does, written once for all back ends.
//!
//! A message goes out through [`Tx`] (`lend` if it is big) and comes in through [`Rx`]. Either
//! waits by way of `wait`, or is watched by way of `watch`. Both share an [`End`], whose background
//! task in `close` sees it out.

mod body;
mod close;
mod draft;
mod end;
mod readiness;
mod rx;
mod shortage;
mod try_recv;
mod tx;
mod wait;
mod zero_copy;

pub(crate) use body::Body;
pub(crate) use draft::{Draft, Rest};
pub(crate) use end::End;
pub use readiness::Interest;
pub(crate) use readiness::{Armable, EventSource, ReadinessFd};
pub(crate) use rx::{Received, Rx};
pub use try_recv::TryRecv;
pub(crate) use tx::{Need, Tx, check_len};
pub(crate) use wait::{Spin, Waiter};
pub use zero_copy::Ticket;
pub(crate) use zero_copy::{Staged, check_zero_copy_send};

use crate::backend::ConnParts;
use crate::config::Config;

/// Makes the two halves of a new connection, and starts its background task.
pub(crate) fn open(parts: ConnParts, config: &Config) -> (Tx, Rx) {
    let ConnParts {
        common,
        info,
        driver,
        send_backend,
        send_ring,
        recv_backend,
        recv_ring,
        is_recv_ring_peer_writable,
    } = parts;
    tracing::debug!(?info, "connected");
    let waiter = Waiter::new(config.wait, info.backend.properties().polls_per_clock_read);
    let end = End::start(common, info, driver, config.linger);
    let tx = Tx::new(end.clone(), send_backend, send_ring, waiter.clone());
    (
        tx,
        Rx::new(
            end,
            recv_backend,
            recv_ring,
            is_recv_ring_peer_writable && config.untrusted,
            waiter,
        ),
    )
}
