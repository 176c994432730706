//! The settings for how, and for how long, a connection waits.

use ringway::Wait;

use super::{ringway_config, set};
use crate::boundary::Failure;
use crate::result::ringway_result;
use crate::timeout::{duration, ringway_duration};

/// How a call waits: one of `RINGWAY_WAIT_...`.
pub type ringway_wait = u32;
/// Spin for as long as that has recently paid off, and then sleep. This is the default.
pub const RINGWAY_WAIT_ADAPTIVE: ringway_wait = 1;
/// Never sleep.
pub const RINGWAY_WAIT_SPIN: ringway_wait = 2;
/// Sleep at once.
pub const RINGWAY_WAIT_SLEEP: ringway_wait = 3;

/// How calls wait.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_wait(
    config: Option<&mut ringway_config>,
    wait: ringway_wait,
) -> ringway_result {
    set(config, |config| {
        let wait = match wait {
            RINGWAY_WAIT_ADAPTIVE => Wait::Adaptive,
            RINGWAY_WAIT_SPIN => Wait::Spin,
            RINGWAY_WAIT_SLEEP => Wait::Sleep,
            _ => return Err(Failure::unknown("ringway_wait", wait)),
        };
        Ok(config.wait(wait))
    })
}

/// The longest that `RINGWAY_WAIT_ADAPTIVE` spins: 100 microseconds by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_spin_time(
    config: Option<&mut ringway_config>,
    time: ringway_duration,
) -> ringway_result {
    set(config, |config| Ok(config.spin_time(duration(time, "time")?)))
}

/// Whether the sends of a burst may share a TCP write or an RDMA post. It is on by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_coalesce_sends(
    config: Option<&mut ringway_config>,
    enabled: bool,
) -> ringway_result {
    set(config, |config| Ok(config.coalesce_sends(enabled)))
}

/// How long connecting may take: 10 s by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_connect_timeout(
    config: Option<&mut ringway_config>,
    time: ringway_duration,
) -> ringway_result {
    set(config, |config| Ok(config.connect_timeout(duration(time, "time")?)))
}

/// The time within which a dead host or link is noticed: 10 s by default, from 2 s to an hour.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_liveness(
    config: Option<&mut ringway_config>,
    time: ringway_duration,
) -> ringway_result {
    set(config, |config| Ok(config.liveness(duration(time, "time")?)))
}

/// How long a close, or the process's exit, waits for a peer that makes no progress: 10 s by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_linger(
    config: Option<&mut ringway_config>,
    time: ringway_duration,
) -> ringway_result {
    set(config, |config| Ok(config.linger(duration(time, "time")?)))
}
