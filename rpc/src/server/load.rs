//! What a whole server holds for its clients, and each connection's share of that.
//!
//! A connection may hold as much as is still free, as a switch shares its buffer, so something is always left for
//! a newcomer. The counts publish no other data, so every access is `Relaxed`. Connections check them only now
//! and then, so each can go over a limit by one call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::caller::Caller;
use super::options::ServerOptions;
use super::scheduler::Turn;
use super::state::ServerState;
use crate::wire::Kind;

/// No client is admitted while this many connections are [stalled](Account::set_stalled). Clients that send and
/// leave would otherwise use up the descriptors. These take a quarter of the usual limit of 1,024.
const MAX_STALLED_CONNECTIONS: usize = 64;

#[derive(Default)]
pub(super) struct Usage {
    pub(super) calls: AtomicUsize,
    pub(super) bytes: AtomicUsize,
    pub(super) streams: AtomicUsize,
}

pub(crate) struct Load {
    pub(super) total: Usage,
    max_calls: usize,
    max_bytes: usize,
    max_streams: usize,
    one_way_calls: AtomicUsize,
    stalled_connections: AtomicUsize,
}

impl Load {
    pub(super) fn new(options: &ServerOptions) -> Self {
        Self {
            total: Usage::default(),
            max_calls: options.max_total_calls,
            max_bytes: options.max_total_bytes,
            max_streams: options.max_total_streams,
            one_way_calls: AtomicUsize::new(0),
            stalled_connections: AtomicUsize::new(0),
        }
    }

    pub(super) fn takes_connections(&self) -> bool {
        self.stalled_connections.load(Relaxed) < MAX_STALLED_CONNECTIONS
    }

    /// Whether a one-way call is pending. `Acquire` pairs with the drop of a [`Charge`], so that a shutdown
    /// returns after all that those calls did.
    pub(super) fn has_one_way_calls(&self) -> bool {
        self.one_way_calls.load(Ordering::Acquire) > 0
    }
}

/// One connection's share of the [`Load`]. It lasts until the last of the connection's calls has ended.
pub(crate) struct Account {
    pub(crate) server: Arc<ServerState>,
    own: Usage,
}

impl Account {
    pub(super) fn new(server: Arc<ServerState>) -> Arc<Self> {
        Arc::new(Self { server, own: Usage::default() })
    }

    /// Whether a call of `kind` may start.
    #[inline]
    pub(super) fn has_room(&self, kind: Kind) -> bool {
        let Load { total, max_calls, max_bytes, .. } = &self.server.load;
        // Those who send one-way calls may be gone, so all is counted as the sender's own.
        let own = if kind == Kind::OneWay { total } else { &self.own };
        own.calls.load(Relaxed) + total.calls.load(Relaxed) < *max_calls
            && own.bytes.load(Relaxed) + total.bytes.load(Relaxed) < *max_bytes
    }

    /// Counts the call of `caller` as pending, until the result is dropped.
    pub(crate) fn charge(self: &Arc<Self>, caller: &Caller) -> Charge {
        let load = &self.server.load;
        let bytes = caller.len.min(load.max_bytes.div_ceil(8));
        for usage in [&self.own, &load.total] {
            usage.calls.fetch_add(1, Relaxed);
            usage.bytes.fetch_add(bytes, Relaxed);
        }
        if caller.is_one_way() {
            load.one_way_calls.fetch_add(1, Relaxed);
        }
        let running = self.server.running.as_ref().filter(|_| !caller.is_stream());
        let _turn = running.map(|scheduler| scheduler.extra_turn());
        Charge { account: self.clone(), bytes, is_one_way: caller.is_one_way(), _turn }
    }

    /// Counts one more stream, if there is room for it.
    pub(super) fn try_add_stream(&self) -> bool {
        let Load { total, max_streams, .. } = &self.server.load;
        let has_room = self.own.streams.load(Relaxed) + total.streams.load(Relaxed) < *max_streams;
        if has_room {
            self.own.streams.fetch_add(1, Relaxed);
            total.streams.fetch_add(1, Relaxed);
        }
        has_room
    }

    pub(super) fn remove_stream(&self) {
        self.own.streams.fetch_sub(1, Relaxed);
        self.server.load.total.streams.fetch_sub(1, Relaxed);
    }

    /// Records a change of whether the connection is stalled: not read because the server is at a limit, or not
    /// read although its client has left.
    pub(super) fn set_stalled(&self, is_stalled: bool) {
        let count = &self.server.load.stalled_connections;
        if is_stalled {
            count.fetch_add(1, Relaxed)
        } else {
            count.fetch_sub(1, Relaxed)
        };
    }
}

/// What one pending call holds. It goes with the call, which may outlive its connection.
pub(crate) struct Charge {
    account: Arc<Account>,
    bytes: usize,
    is_one_way: bool,
    /// Its place among `ServerOptions::max_running`.
    _turn: Option<Turn>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let load = &self.account.server.load;
        for usage in [&self.account.own, &load.total] {
            usage.calls.fetch_sub(1, Relaxed);
            usage.bytes.fetch_sub(self.bytes, Relaxed);
        }
        if self.is_one_way {
            load.one_way_calls.fetch_sub(1, Ordering::Release);
        }
    }
}
