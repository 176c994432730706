//! Many connections and listeners in the caller's thread: in a [`Poller`], or as [`Pollable`]s in an
//! event loop of the user's own. `poll_set.rs` does the waiting, for the reactor too.

mod epoll_registry;
mod key;
mod poll_set;
mod pollable;
mod poller;
mod wake_state;
mod waker;
mod watched_fd;
mod woken_sources;

pub use key::{Key, Ready};
pub(crate) use poll_set::PollSet;
pub use pollable::Pollable;
pub use poller::Poller;
pub use waker::Waker;
pub use watched_fd::WatchedFd;
#[cfg(feature = "tokio")]
pub(crate) use {epoll_registry::EpollRegistry, woken_sources::WokenSources};
