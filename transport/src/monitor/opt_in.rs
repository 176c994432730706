//! Opting in, by a call or by the environment.

use std::sync::atomic::{AtomicU32, Ordering};

use tracing::Level;

use super::server;
use crate::error::{ErrorKind, Result};
use crate::sys::linux::log;
use crate::sys::linux::process::{ForkGeneration, PerProcess};
use crate::sys::lock;

const VARIABLE: &str = "RINGWAY_STAT";

static IS_STARTED: PerProcess<bool> = PerProcess::new();

/// The fork count of the process that has acted on `VARIABLE`. It only saves work, so accesses are relaxed.
static SETTLED_IN: AtomicU32 = AtomicU32::new(u32::MAX);

/// Lets `ringway stat` and [`query`](super::query) see this process until it ends. A second call does nothing.
/// With `RINGWAY_STAT=1` in the environment, the first listener or connection makes this call.
///
/// It takes two file descriptors, and a thread that sleeps until it is asked. It makes no file. A forked child is
/// not seen until it opts in itself.
///
/// # Errors
/// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the process is out of file descriptors or threads.
pub fn start() -> Result<()> {
    let mut is_started = lock(IS_STARTED.get());
    if !*is_started {
        server::spawn()?;
        *is_started = true;
    }
    Ok(())
}

/// Opts in if the environment asks for it. Every new listener and connection calls this.
pub(crate) fn start_from_environment() {
    if SETTLED_IN.load(Ordering::Relaxed) == ForkGeneration::current_count() {
        return;
    }
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    match parse_switch(&value.to_string_lossy()) {
        Some(false) => {}
        Some(true) => {
            if let Err(error) = start() {
                let may_pass = error.kind() == ErrorKind::ResourceLimit;
                log::defer(Level::WARN, move || tracing::warn!(%error, "cannot act on {VARIABLE}"));
                if may_pass {
                    return;
                }
            }
        }
        None => log::defer(Level::WARN, move || {
            tracing::warn!(?value, "{VARIABLE} is ignored; set it to 1 or 0");
        }),
    }
    SETTLED_IN.store(ForkGeneration::current_count(), Ordering::Relaxed);
}

/// Quotes are dropped, since `docker run --env-file` leaves them in a value.
fn parse_switch(value: &str) -> Option<bool> {
    match value.trim().trim_matches(['"', '\'']).to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" | "enable" | "enabled" => Some(true),
        "" | "0" | "false" | "f" | "no" | "n" | "off" | "disable" | "disabled" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_takes_the_usual_spellings() {
        for value in ["1", "true", "TRUE", "Yes", "on", " 1\r", "\"1\""] {
            assert_eq!(parse_switch(value), Some(true), "{value:?}");
        }
        for value in ["", "0", "False", "no", "OFF", "'0'"] {
            assert_eq!(parse_switch(value), Some(false), "{value:?}");
        }
        assert_eq!(parse_switch("maybe"), None);
    }
}
