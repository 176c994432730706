//! What a connection does, written once for all back ends.
//!
//! | Module | Its job |
//! |---|---|
//! | `tx`, `rx` | The sending half [`Tx`] and the receiving half [`Rx`] |
//! | `need` | The room that a send waits for |
//! | `draft`, `gather` | A message of unknown length being written; one in several slices |
//! | `body`, `recycled` | An owned message that was received; the memory for its copy |
//! | `wait`, `sleep`, `interrupt` | How a blocking call spins and sleeps, and how another thread ends that |
//! | `readiness`, `readiness_fd`, `interest` | How an event loop waits instead |
//! | `end` | [`End`], which the halves share |
//! | `counters`, `registry` | The counts behind `Stats`; the list of the process's connections |
//! | `close`, `task` | Closing, and the background task that completes it |
//! | `checks` | Checks of the application's arguments |

mod body;
mod checks;
mod close;
mod counters;
mod draft;
mod end;
mod gather;
mod interest;
mod interrupt;
mod need;
mod readiness;
mod readiness_fd;
mod recycled;
mod registry;
mod rx;
mod sleep;
mod task;
mod try_recv;
mod tx;
mod wait;

use std::sync::Arc;

pub(crate) use body::Body;
pub(crate) use checks::{check_len, check_zero_copy_send};
pub(crate) use draft::{Draft, Unsent};
pub(crate) use end::End;
pub(crate) use gather::Gather;
pub use interest::Interest;
pub(crate) use interrupt::Scope;
pub(crate) use need::Need;
pub(crate) use readiness::{Armable, Source};
pub(crate) use readiness_fd::ReadinessFd;
pub(crate) use registry::connections;
pub(crate) use rx::{Received, Rx};
use task::ConnTask;
pub use try_recv::TryRecv;
pub use tx::Ticket;
pub(crate) use tx::{Flush, Tx, Urgency};
pub(crate) use wait::{Spin, Waiter};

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
    let waiter = Waiter::new(config.wait, info.backend.properties().polls_per_clock_read)
        .with_spin_time(config.spin_time);
    let end = Arc::new(End::new(common, info, driver, config.linger));
    registry::add(&end);
    end.common.task_handle.start(ConnTask::new(end.clone()));
    let tx = Tx::new(end.clone(), send_backend, send_ring, waiter.clone());
    let is_ring_untrusted = is_recv_ring_peer_writable && config.untrusted;
    let rx = Rx::new(end, recv_backend, recv_ring, is_ring_untrusted, waiter);
    (tx, rx)
}
