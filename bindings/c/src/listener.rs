//! Listening and accepting.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use ringway::Listener;

use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, Failure, call, get};
use crate::bytes::c_string;
use crate::config::ringway_config;
use crate::connection::ringway_connection;
use crate::request::ringway_request;
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// Takes connections at one address. Handshakes run in the background.
#[derive(Debug)]
pub struct ringway_listener {
    pub(crate) listener: Listener,
    local_addr: CString,
}

/// Listens at an address such as "shm://name", "tcp://0.0.0.0:7471", "rdma://192.0.2.1:7471" or
/// "auto://0.0.0.0:7471". With port 0 or no name, one is picked. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_listener_bind(
    address: *const c_char,
    config: Option<&ringway_config>,
    listener: Option<&mut MaybeUninit<*mut ringway_listener>>,
) -> ringway_result {
    call(|| {
        let handle = output(listener, "listener")?;
        // SAFETY: the header's rule for pointers.
        let address = unsafe { arguments::text(address, "address") }?;
        let listener = Listener::bind_with(address, &ringway_config::or_default(config))?;
        let local_addr = c_string(listener.local_addr());
        *handle = new_handle(ringway_listener { listener, local_addr });
        Ok(())
    })
}

/// Where it listens, with the port or the name that was picked.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_local_addr(
    listener: Option<&ringway_listener>,
) -> *const c_char {
    get(|| Ok(required(listener, "listener")?.local_addr.as_ptr()))
}

/// Waits for the next client, and accepts it. `RINGWAY_RESOURCE_LIMIT` and `RINGWAY_LOCKED_MEMORY`
/// fail one connection: go on accepting.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_accept(
    listener: Option<&ringway_listener>,
    timeout: ringway_duration,
    connection: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        let connection = output(connection, "connection")?;
        let listener = &required(listener, "listener")?.listener;
        *connection = ringway_connection::new_handle(match Timeout::new(timeout)? {
            Timeout::Zero => listener.try_accept()?.ok_or(Failure::WouldBlock)?,
            Timeout::After(time) => listener.accept_timeout(time)?,
            Timeout::Never => listener.accept()?,
        });
        Ok(())
    })
}

/// Waits for the next client, and shows its request before it is answered.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_request(
    listener: Option<&ringway_listener>,
    timeout: ringway_duration,
    request: Option<&mut MaybeUninit<*mut ringway_request>>,
) -> ringway_result {
    call(|| {
        let request = output(request, "request")?;
        let listener = &required(listener, "listener")?.listener;
        *request = ringway_request::new_handle(match Timeout::new(timeout)? {
            Timeout::Zero => listener.try_request()?.ok_or(Failure::WouldBlock)?,
            Timeout::After(time) => listener.request_timeout(time)?,
            Timeout::Never => listener.request()?,
        });
        Ok(())
    })
}

/// Frees the address, and refuses the clients that wait. Accepted connections go on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_free(listener: Option<Box<ringway_listener>>) {
    boundary::free(listener);
}
