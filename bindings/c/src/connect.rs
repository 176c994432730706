//! The ways to connect.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use ringway::{Connecting, Connection};

use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, Failure, call};
use crate::config::ringway_config;
use crate::connection::ringway_connection;
use crate::result::ringway_result;

/// Connects to a listener, and waits until it has accepted, for `ringway_config_connect_timeout` at
/// most. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_connect(
    address: *const c_char,
    config: Option<&ringway_config>,
    connection: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        let connection = output(connection, "connection")?;
        // SAFETY: the header's rule for pointers.
        let address = unsafe { arguments::text(address, "address") }?;
        let connected = Connection::connect_with(address, &ringway_config::or_default(config))?;
        *connection = ringway_connection::new_handle(connected);
        Ok(())
    })
}

/// Makes two connected ends, for tests, at an address such as "shm://" or "tcp://127.0.0.1:0".
/// `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_pair(
    address: *const c_char,
    config: Option<&ringway_config>,
    client: Option<&mut MaybeUninit<*mut ringway_connection>>,
    server: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        // Both are cleared before either is checked.
        let (client, server) = (output(client, "client"), output(server, "server"));
        let (client, server) = (client?, server?);
        // SAFETY: the header's rule for pointers.
        let address = unsafe { arguments::text(address, "address") }?;
        let (connected, accepted) =
            Connection::pair_with(address, &ringway_config::or_default(config))?;
        *client = ringway_connection::new_handle(connected);
        *server = ringway_connection::new_handle(accepted);
        Ok(())
    })
}

/// Connects two peers. Each calls this with its own address and the other's, in any order, and both
/// get the same connection. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_rendezvous(
    local: *const c_char,
    remote: *const c_char,
    config: Option<&ringway_config>,
    connection: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        let connection = output(connection, "connection")?;
        // SAFETY: the header's rule for pointers.
        let (local, remote) =
            unsafe { (arguments::text(local, "local")?, arguments::text(remote, "remote")?) };
        let connected =
            Connection::rendezvous_with(local, remote, &ringway_config::or_default(config))?;
        *connection = ringway_connection::new_handle(connected);
        Ok(())
    })
}

/// A connect for an event loop. It makes progress only inside its own calls.
#[derive(Debug)]
pub struct ringway_connecting(pub(crate) Connecting);

/// Begins to connect, and never waits. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connecting_start(
    address: *const c_char,
    config: Option<&ringway_config>,
    connecting: Option<&mut MaybeUninit<*mut ringway_connecting>>,
) -> ringway_result {
    call(|| {
        let connecting = output(connecting, "connecting")?;
        // SAFETY: the header's rule for pointers.
        let address = unsafe { arguments::text(address, "address") }?;
        let started = Connecting::start_with(address, &ringway_config::or_default(config))?;
        *connecting = new_handle(ringway_connecting(started));
        Ok(())
    })
}

/// Goes as far as it can without waiting. Any result but `RINGWAY_WOULD_BLOCK` is the outcome.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connecting_try_wait(
    connecting: Option<&mut ringway_connecting>,
    connection: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        let connection = output(connection, "connection")?;
        let connected = required(connecting, "connecting")?.0.try_wait()?;
        *connection = ringway_connection::new_handle(connected.ok_or(Failure::WouldBlock)?);
        Ok(())
    })
}

/// Gives up, unless the connection has been made.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connecting_free(connecting: Option<Box<ringway_connecting>>) {
    boundary::free(connecting);
}
