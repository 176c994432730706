//! What a connection does, written once for all back ends.
//!
//! A message goes out through [`Tx`] (`lend` if it is big) and comes in through [`Rx`]. Either
//! waits by way of `wait`, or is watched by way of `watch`. Both share an [`End`], whose background
//! task in `close` sees it out.

mod body;
mod close;
mod draft;
mod end;
mod lend;
mod rx;
mod shortage;
mod try_recv;
mod tx;
mod wait;
mod watch;

pub(crate) use body::Body;
pub(crate) use draft::{Draft, Rest};
pub(crate) use end::End;
pub use lend::Ticket;
pub(crate) use lend::{Staged, check_loan};
pub(crate) use rx::{Rx, Taken};
pub use try_recv::TryRecv;
pub(crate) use tx::{Need, Tx, check_len};
pub(crate) use wait::{Spin, Waiter};
pub use watch::Interest;
pub(crate) use watch::{Beacon, Source, Watched};

use crate::config::Config;
use crate::link::Link;

/// Makes the two halves of a new connection, and starts its background task.
pub(crate) fn open(link: Link, config: &Config) -> (Tx, Rx) {
    let Link { common, info, driver, outlet, outgoing, inlet, incoming, exposed } = link;
    tracing::debug!(?info, "connected");
    let waiter = Waiter::new(config.wait, info.backend);
    let end = End::start(common, info, driver, config.linger);
    let tx = Tx::new(end.clone(), outlet, outgoing, waiter.clone());
    (tx, Rx::new(end, inlet, incoming, exposed && config.untrusted, waiter))
}
