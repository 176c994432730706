//! The settings for sizes and pools.

use super::{ringway_config, set};
use crate::arguments::required;
use crate::pool::ringway_pool;
use crate::result::ringway_result;
use crate::timeout::{optional_duration, ringway_duration};

/// The bytes in each direction's ring: a power of two from 4 KiB to 1 GiB, 128 KiB by default.
/// Messages of up to a quarter of it travel in the ring, and longer ones in pool buffers.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_ring_size(
    config: Option<&mut ringway_config>,
    bytes: usize,
) -> ringway_result {
    set(config, |config| Ok(config.ring_size(bytes)))
}

/// The longest message in either direction: 1 GiB by default, and under 4 GiB.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_max_message_size(
    config: Option<&mut ringway_config>,
    bytes: usize,
) -> ringway_result {
    set(config, |config| Ok(config.max_message_size(bytes)))
}

/// The pool bytes that may be in flight to the peer: a power of two from 4 KiB, 16 MiB by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_max_in_flight(
    config: Option<&mut ringway_config>,
    bytes: usize,
) -> ringway_result {
    set(config, |config| Ok(config.max_in_flight(bytes)))
}

/// Uses `pool` in place of a private one, so that its buffers can go to many peers with no copy.
/// Each of those peers can read all of the pool.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_pool(
    config: Option<&mut ringway_config>,
    pool: Option<&ringway_pool>,
) -> ringway_result {
    set(config, |config| Ok(config.pool(&required(pool, "pool")?.0)))
}

/// The limit of each connection's private pool: 4 GiB by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_pool_limit(
    config: Option<&mut ringway_config>,
    bytes: usize,
) -> ringway_result {
    set(config, |config| Ok(config.pool_limit(bytes)))
}

/// How long a private pool keeps memory that is not used: 10 s by default, or `RINGWAY_FOREVER`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_pool_idle_timeout(
    config: Option<&mut ringway_config>,
    time: ringway_duration,
) -> ringway_result {
    set(config, |config| Ok(config.pool_idle_timeout(optional_duration(time, "time")?)))
}

/// Whether a private pool takes reserved huge pages. It is off by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_pool_huge_pages(
    config: Option<&mut ringway_config>,
    enabled: bool,
) -> ringway_result {
    set(config, |config| Ok(config.pool_huge_pages(enabled)))
}

/// Whether to copy what the peer could still change before showing it. It is off by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_untrusted(
    config: Option<&mut ringway_config>,
    enabled: bool,
) -> ringway_result {
    set(config, |config| Ok(config.untrusted(enabled)))
}
