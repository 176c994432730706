//! What a whole server holds for its clients, and each connection's share of that.
//!
//! A connection may hold as much as is still free, as a switch shares its buffer, so something is always left for
//! a newcomer. The counts publish no other data, so every access is `Relaxed`. Threads that check them together can
//! each go over a limit by one call, and so can a connection with nothing pending, which checks only now and then.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::caller::Caller;
use super::options::ServerOptions;
use super::scheduler::{Scheduler, Turn};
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
    /// Apart from `bytes`, since a call that waited for streams to end would stop them from being read.
    pub(super) stream_bytes: AtomicUsize,
}

pub(crate) struct Load {
    pub(super) total: Usage,
    /// The one-way calls that have been read, and wait for a turn.
    waiting_one_way: Usage,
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
            waiting_one_way: Usage::default(),
            max_calls: options.max_total_calls,
            max_bytes: options.max_total_bytes,
            max_streams: options.max_total_streams,
            one_way_calls: AtomicUsize::new(0),
            stalled_connections: AtomicUsize::new(0),
        }
    }

    /// What `len` bytes of one call count as. A huge one must not shut the others out.
    fn counted(&self, len: usize) -> usize {
        len.min(self.max_bytes.div_ceil(8))
    }

    pub(super) fn add_waiting_one_way(&self, len: usize) {
        self.waiting_one_way.calls.fetch_add(1, Relaxed);
        self.waiting_one_way.bytes.fetch_add(self.counted(len), Relaxed);
    }

    pub(super) fn remove_waiting_one_way(&self, len: usize) {
        self.waiting_one_way.calls.fetch_sub(1, Relaxed);
        self.waiting_one_way.bytes.fetch_sub(self.counted(len), Relaxed);
    }

    /// Whether all one-way calls that wait could start now, as they do when their clients leave.
    pub(super) fn has_room_for_waiting_one_way(&self) -> bool {
        let Self { total, waiting_one_way: waiting, .. } = self;
        total.calls.load(Relaxed) + waiting.calls.load(Relaxed) <= self.max_calls / 2
            && total.bytes.load(Relaxed) + waiting.bytes.load(Relaxed) <= self.max_bytes / 2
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

    /// Whether a call of `kind` may start. One with streams was counted when it arrived.
    #[inline]
    pub(super) fn has_room(&self, kind: Kind) -> bool {
        if kind == Kind::Open {
            return true;
        }
        let Load { total, max_calls, max_bytes, .. } = &self.server.load;
        // Those who send one-way calls may be gone, so all is counted as the sender's own.
        let own = if kind == Kind::OneWay { total } else { &self.own };
        own.calls.load(Relaxed) + total.calls.load(Relaxed) < *max_calls
            && own.bytes.load(Relaxed) + total.bytes.load(Relaxed) < *max_bytes
    }

    /// Counts the call of `caller` as pending, until the result is dropped. One with streams has a [`StreamCharge`].
    pub(crate) fn charge(self: &Arc<Self>, caller: &Caller) -> Option<Charge> {
        if caller.is_stream() {
            return None;
        }
        let load = &self.server.load;
        let bytes = load.counted(caller.len);
        for usage in [&self.own, &load.total] {
            usage.calls.fetch_add(1, Relaxed);
            usage.bytes.fetch_add(bytes, Relaxed);
        }
        if caller.is_one_way() {
            load.one_way_calls.fetch_add(1, Relaxed);
        }
        let _turn = self.server.running.as_ref().map(Scheduler::extra_turn);
        Some(Charge { account: self.clone(), bytes, is_one_way: caller.is_one_way(), _turn })
    }

    /// Counts a call with streams that came with `len` bytes, if there is room for it.
    pub(super) fn charge_stream(self: &Arc<Self>, len: usize) -> Option<StreamCharge> {
        let Load { total, max_streams, .. } = &self.server.load;
        if self.own.streams.load(Relaxed) + total.streams.load(Relaxed) >= *max_streams {
            return None;
        }
        self.own.streams.fetch_add(1, Relaxed);
        total.streams.fetch_add(1, Relaxed);
        let mut charge = StreamCharge { account: self.clone(), bytes: 0, largest_message: 0 };
        charge.try_add(len).then_some(charge)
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

/// What a call with streams holds besides its windows: the bytes that it came with, and its largest message.
pub(super) struct StreamCharge {
    account: Arc<Account>,
    bytes: usize,
    largest_message: usize,
}

impl StreamCharge {
    /// Counts a message that is larger than the stream's window. Returns whether there is room for it.
    pub(super) fn try_add_message(&mut self, len: usize) -> bool {
        let growth = len.saturating_sub(self.largest_message);
        self.largest_message += growth;
        growth == 0 || self.try_add(growth)
    }

    fn try_add(&mut self, len: usize) -> bool {
        let Account { server, own } = &*self.account;
        let total = &server.load.total;
        if own.stream_bytes.load(Relaxed) + total.stream_bytes.load(Relaxed)
            >= server.load.max_bytes
        {
            return false;
        }
        let added = server.load.counted(self.bytes + len) - self.bytes;
        self.bytes += added;
        own.stream_bytes.fetch_add(added, Relaxed);
        total.stream_bytes.fetch_add(added, Relaxed);
        true
    }
}

impl Drop for StreamCharge {
    fn drop(&mut self) {
        for usage in [&self.account.own, &self.account.server.load.total] {
            usage.streams.fetch_sub(1, Relaxed);
            usage.stream_bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}
