//! How the back ends differ. The layers above test these properties, and never compare a `Backend`.

use crate::address::Backend;

/// What the layers above may need to know of a back end.
#[derive(Debug)]
pub(crate) struct Properties {
    /// Both processes map the rings. A frame becomes visible with no call to the back end, a flush
    /// is one store, and the peer can read all of our ring, padding included.
    pub(crate) has_shared_rings: bool,
    /// Checking for work makes no system call, so spinning is faster than waiting on a file
    /// descriptor.
    pub(crate) is_cheap_to_poll: bool,
    /// How many checks for work a spinning wait makes between two readings of the clock.
    pub(crate) polls_per_clock_read: u32,
    /// Each of the peer's flushes is announced by a completion of its own, so the end of the reader's
    /// window does not mean that nothing more has arrived.
    pub(crate) has_completions: bool,
    /// The peer maps pool chunks through their files, and reads a large payload where it is.
    pub(crate) maps_peer_pool: bool,
    /// `Config::rdma_mode` applies.
    pub(crate) has_modes: bool,
    /// An address names a host and a port, and not a local name or a path.
    pub(crate) has_host_and_port: bool,
}

const SHM: Properties = Properties {
    has_shared_rings: true,
    is_cheap_to_poll: true,
    // A check is one load.
    polls_per_clock_read: 64,
    has_completions: false,
    maps_peer_pool: true,
    has_modes: false,
    has_host_and_port: false,
};

const RDMA: Properties = Properties {
    has_shared_rings: false,
    is_cheap_to_poll: true,
    // A check polls the completion queue.
    polls_per_clock_read: 16,
    has_completions: true,
    maps_peer_pool: false,
    has_modes: true,
    has_host_and_port: true,
};

const TCP: Properties = Properties {
    has_shared_rings: false,
    is_cheap_to_poll: false,
    // A check is a system call.
    polls_per_clock_read: 2,
    has_completions: false,
    maps_peer_pool: false,
    has_modes: false,
    has_host_and_port: true,
};

impl Properties {
    /// `polls_per_clock_read` for an event loop, which may watch any mix of back ends.
    pub(crate) const EVENT_LOOP_POLLS_PER_CLOCK_READ: u32 = SHM.polls_per_clock_read;
}

impl Backend {
    #[inline]
    pub(crate) const fn properties(self) -> &'static Properties {
        match self {
            Self::Shm => &SHM,
            Self::Rdma => &RDMA,
            Self::Tcp => &TCP,
        }
    }
}
