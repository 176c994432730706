//! The background thread. There is one per process, started on first use, and it runs [`Task`]s such
//! as handshakes and closes. It is not on the data path: it moves a message only when the application
//! is not there to do so.
//!
//! Invariant: the thread runs none of the application's code, which could block it or unwind through
//! it. Tasks pass wakers to [`wake`], and log through `sys::linux::log`.

mod executor;
mod exit;
mod task;
mod timers;

pub(crate) use executor::{TaskHandle, wake};
pub use exit::prepare_exit;
pub(crate) use exit::{ExitHold, is_exiting};
pub(crate) use task::{Task, TaskStatus};
pub(crate) use timers::next_tick;
