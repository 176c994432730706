//! Settings. Each of `Config`'s has a function in one of the files beside this one.

// The header has the calls in this order.
pub mod memory;

pub mod waiting;

pub mod handshake;

pub mod tls;

pub mod network;

use std::mem::MaybeUninit;

use ringway::Config;

use crate::arguments::{new_handle, output, required};
use crate::boundary::{self, Result, call};
use crate::result::ringway_result;

/// Settings for a connection, or for all that a listener accepts. Their ranges are checked when they
/// are used. A call copies what it needs, so they may be changed or freed afterwards.
#[derive(Debug)]
pub struct ringway_config(pub(crate) Config);

impl ringway_config {
    /// The settings of an argument that may be null.
    pub(crate) fn or_default(config: Option<&Self>) -> Config {
        config.map_or_else(Config::default, |config| config.0.clone())
    }
}

/// The body of a setter. If `change` fails, the settings stay as they were.
fn set(
    config: Option<&mut ringway_config>,
    change: impl FnOnce(Config) -> Result<Config>,
) -> ringway_result {
    call(|| {
        let config = required(config, "config")?;
        config.0 = change(config.0.clone())?;
        Ok(())
    })
}

/// Makes the default settings.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_new(
    config: Option<&mut MaybeUninit<*mut ringway_config>>,
) -> ringway_result {
    call(|| {
        let config = output(config, "config")?;
        *config = new_handle(ringway_config(Config::default()));
        Ok(())
    })
}

/// Frees the settings.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_free(config: Option<Box<ringway_config>>) {
    boundary::free(config);
}
