//! The RDMA protocol: windows, credits and reads, with no verbs, lock or clock.
//!
//! It takes [`Completion`]s and the time, and returns [`WorkRequest`]s for the driver to post. So the
//! tests join two ends in virtual time. `docs/protocol.md` has the formats.
//!
//! | Type | Its state | Its owner in the driver |
//! |---|---|---|
//! | [`SendWindow`] | Where in the send ring the next frames go | The sending half |
//! | [`SendQueue`] | Send-queue slots, the credits that we hold, and the credits that we owe | The send lock |
//! | [`CompletionHandler`] | The [`RecvQueue`](recv_queue::RecvQueue), the [`Reads`](reads::Reads), and what completions have reported | The receive lock |
//! | [`RecvWindow`] | How far the reader has come | The receiving half |
//!
//! The state is split in this way so that the two halves of a connection share nothing for most
//! messages.
//!
//! # How a credit is returned
//!
//! 1. The peer's data send spends one of its receive credits, and in write-ring mode some ring bytes.
//! 2. [`CompletionHandler::handle_completion`] records the frames for the reader.
//! 3. [`RecvWindow::release`] frees what the reader has read.
//! 4. The driver posts the free receives again. [`CompletionHandler::update_send_queue`] then adds them
//!    and the free ring bytes to the send queue's pending credits.
//! 5. `SendQueue::return_credits` puts them in the immediate of our next send. If enough are pending
//!    before that, [`SendQueue::poll_send`] makes a control send for them.
//! 6. The peer's `CompletionHandler::collect_credit` reads them from the immediate, and its
//!    `update_send_queue` passes them to [`SendQueue::handle_credit`].
#![forbid(unsafe_code)]

mod completion_handler;
mod reads;
mod recv_queue;
mod recv_window;
mod send_queue;
mod send_window;
mod sizes;
#[cfg(test)]
mod tests;
mod work;

pub(super) use completion_handler::{CompletionHandler, ConnEvents};
pub(super) use reads::{BounceCopy, ReadLimits};
pub(super) use recv_window::RecvWindow;
pub(super) use send_queue::{ABORT_REASON_IMMEDIATE, SendQueue};
pub(super) use send_window::SendWindow;
pub(super) use sizes::Sizes;
pub(super) use work::{
    Completion, ReadRequest, ReadTarget, RemoteAddress, SendOpcode, SendRequest, WorkRequest,
};
