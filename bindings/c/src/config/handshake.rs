//! The settings for who may connect, and for what the ends tell each other then.

use std::ffi::{c_char, c_void};

use super::{ringway_config, set};
use crate::arguments;
use crate::result::ringway_result;

/// The most bytes of user data, of a reply and of a rejection.
pub const RINGWAY_MAX_USER_DATA: usize = 4096;
const _: () = assert!(RINGWAY_MAX_USER_DATA == ringway::MAX_USER_DATA);

/// Bytes for the listener to see before it accepts: `RINGWAY_MAX_USER_DATA` at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_user_data(
    config: Option<&mut ringway_config>,
    data: *const c_void,
    len: usize,
) -> ringway_result {
    set(config, |config| {
        // SAFETY: the header's rule for pointers.
        Ok(config.user_data(unsafe { arguments::bytes(data, len, "data") }?))
    })
}

/// Offers a feature of your own protocol. See `ringway_info_peer_feature`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_offer_feature(
    config: Option<&mut ringway_config>,
    name: *const c_char,
    value: *const c_void,
    len: usize,
) -> ringway_result {
    set(config, |config| {
        // SAFETY: the header's rule for pointers.
        let (name, value) =
            unsafe { (arguments::text(name, "name")?, arguments::bytes(value, len, "value")?) };
        Ok(config.offer_feature(name, value))
    })
}

/// Offers a feature, and makes no connection with a peer that lacks it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_require_feature(
    config: Option<&mut ringway_config>,
    name: *const c_char,
    value: *const c_void,
    len: usize,
) -> ringway_result {
    set(config, |config| {
        // SAFETY: the header's rule for pointers.
        let (name, value) =
            unsafe { (arguments::text(name, "name")?, arguments::bytes(value, len, "value")?) };
        Ok(config.require_feature(name, value))
    })
}

/// Connects only to peers that have the same secret, of at least 16 random bytes. It encrypts nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_secret(
    config: Option<&mut ringway_config>,
    data: *const c_void,
    len: usize,
) -> ringway_result {
    set(config, |config| {
        // SAFETY: the header's rule for pointers.
        Ok(config.secret(unsafe { arguments::bytes(data, len, "data") }?))
    })
}

/// The permissions of the socket file of a listener at a `shm:///path` address, such as 0660.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_socket_file_mode(
    config: Option<&mut ringway_config>,
    mode: u32,
) -> ringway_result {
    set(config, |config| Ok(config.socket_file_mode(mode)))
}

/// How many requests a listener keeps waiting, and how many unfinished handshakes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_backlog(
    config: Option<&mut ringway_config>,
    requests: usize,
) -> ringway_result {
    set(config, |config| Ok(config.backlog(requests)))
}
