//! Counters. They are read one by one, so that new ones break no program.

use std::mem::MaybeUninit;

use crate::arguments::{output, required};
use crate::boundary::{Failure, call};
use crate::connection::{halves, ringway_connection, with_halves};
use crate::pool::ringway_pool;
use crate::result::ringway_result;

/// A counter of a connection: one of `RINGWAY_STAT_...`.
pub type ringway_connection_counter = u32;
/// Messages sent.
pub const RINGWAY_STAT_MESSAGES_SENT: ringway_connection_counter = 1;
/// Payload bytes sent.
pub const RINGWAY_STAT_BYTES_SENT: ringway_connection_counter = 2;
/// Messages received.
pub const RINGWAY_STAT_MESSAGES_RECEIVED: ringway_connection_counter = 3;
/// Payload bytes received.
pub const RINGWAY_STAT_BYTES_RECEIVED: ringway_connection_counter = 4;
/// Times that the library copied a payload.
pub const RINGWAY_STAT_COPIES: ringway_connection_counter = 5;
/// Times that this end notified the peer.
pub const RINGWAY_STAT_DOORBELLS: ringway_connection_counter = 6;
/// RDMA send-queue completions polled.
pub const RINGWAY_STAT_SEND_COMPLETIONS: ringway_connection_counter = 7;
/// Sends that found no room at first.
pub const RINGWAY_STAT_STALLS: ringway_connection_counter = 8;
/// Times that a call went to sleep.
pub const RINGWAY_STAT_SLEEPS: ringway_connection_counter = 9;
/// Bytes that were sent and that the peer has not released.
pub const RINGWAY_STAT_BACKLOG_BYTES: ringway_connection_counter = 10;
/// Pool buffers that were sent and that the peer has not released.
pub const RINGWAY_STAT_BUFFERS_IN_FLIGHT: ringway_connection_counter = 11;
/// Memory of this end's rings and receive buffers.
pub const RINGWAY_STAT_RING_BYTES: ringway_connection_counter = 12;

/// A counter of a pool: one of `RINGWAY_POOL_STAT_...`.
// The numbers differ from a connection's, so that mixing them up is an error.
pub type ringway_pool_counter = u32;
/// Memory taken from the system.
pub const RINGWAY_POOL_STAT_RESERVED_BYTES: ringway_pool_counter = 101;
/// Memory in buffers that are held or in flight.
pub const RINGWAY_POOL_STAT_USED_BYTES: ringway_pool_counter = 102;
/// Times that the pool took a chunk from the system.
pub const RINGWAY_POOL_STAT_GROWTHS: ringway_pool_counter = 103;
/// Times that the pool registered memory with an RDMA device.
pub const RINGWAY_POOL_STAT_REGISTRATIONS: ringway_pool_counter = 104;

/// Reads one of a connection's counters. A half has 0 for those of the other half.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_stat(
    connection: Option<&ringway_connection>,
    stat: ringway_connection_counter,
    value: Option<&mut MaybeUninit<u64>>,
) -> ringway_result {
    call(|| {
        let value = output(value, "value")?;
        let stats =
            with_halves!(halves(connection)?, [Both, Sender, Receiver], |half| half.stats());
        *value = match stat {
            RINGWAY_STAT_MESSAGES_SENT => stats.messages_sent,
            RINGWAY_STAT_BYTES_SENT => stats.bytes_sent,
            RINGWAY_STAT_MESSAGES_RECEIVED => stats.messages_received,
            RINGWAY_STAT_BYTES_RECEIVED => stats.bytes_received,
            RINGWAY_STAT_COPIES => stats.copies,
            RINGWAY_STAT_DOORBELLS => stats.doorbells,
            RINGWAY_STAT_SEND_COMPLETIONS => stats.send_completions,
            RINGWAY_STAT_STALLS => stats.stalls,
            RINGWAY_STAT_SLEEPS => stats.sleeps,
            RINGWAY_STAT_BACKLOG_BYTES => stats.backlog_bytes,
            RINGWAY_STAT_BUFFERS_IN_FLIGHT => stats.buffers_in_flight,
            RINGWAY_STAT_RING_BYTES => stats.ring_bytes,
            _ => return Err(Failure::unknown("ringway_connection_counter", stat)),
        };
        Ok(())
    })
}

/// Reads one of a pool's counters.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_stat(
    pool: Option<&ringway_pool>,
    stat: ringway_pool_counter,
    value: Option<&mut MaybeUninit<u64>>,
) -> ringway_result {
    call(|| {
        let value = output(value, "value")?;
        let stats = required(pool, "pool")?.0.stats();
        *value = match stat {
            RINGWAY_POOL_STAT_RESERVED_BYTES => stats.reserved_bytes,
            RINGWAY_POOL_STAT_USED_BYTES => stats.used_bytes,
            RINGWAY_POOL_STAT_GROWTHS => stats.growths,
            RINGWAY_POOL_STAT_REGISTRATIONS => stats.registrations,
            _ => return Err(Failure::unknown("ringway_pool_counter", stat)),
        };
        Ok(())
    })
}
