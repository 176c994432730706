//! An endpoint's handle: making it, notices, and ending it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ringway::rma::Endpoint;

use crate::arguments::{self, new_handle, output, required, take};
use crate::boundary::{self, call, get, received, received_at_once};
use crate::connection::{Halves, halves_mut, ringway_connection, take_both};
use crate::info::ringway_info;
use crate::message::ringway_message;
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// One end of one-sided access: it grants memory to its peer, reads and writes what the peer has
/// granted, and exchanges notices. An interrupter does not end its waits.
#[derive(Debug)]
pub struct ringway_endpoint {
    pub(crate) endpoint: Endpoint,
    info: Arc<ringway_info>,
}

/// Turns a whole connection into an endpoint, and never waits. The peer must do the same, and each
/// must first receive the messages that the other has sent. It uses up the connection only if it
/// succeeds, and then closes its descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_new(
    connection: Option<&mut Option<Box<ringway_connection>>>,
    endpoint: Option<&mut MaybeUninit<*mut ringway_endpoint>>,
) -> ringway_result {
    call(|| {
        let handle = output(endpoint, "endpoint")?;
        let connection = required(connection, "connection")?;
        let halves = halves_mut(connection.as_deref_mut())?;
        match Endpoint::new(take_both(halves)?) {
            Ok(endpoint) => {
                *connection = None;
                *handle = new_handle(ringway_endpoint {
                    info: ringway_info::new(endpoint.info()),
                    endpoint,
                });
                Ok(())
            }
            Err(returned) => {
                let (error, unchanged) = returned.into_parts();
                *halves = Halves::Both(unchanged);
                Err(error.into())
            }
        }
    })
}

/// What the two ends of the connection agreed on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_info(
    endpoint: Option<&ringway_endpoint>,
) -> *const ringway_info {
    get(|| Ok(Arc::as_ptr(&required(endpoint, "endpoint")?.info)))
}

/// Sends a notice of up to 1 MiB. It arrives once, in order, and after every transfer that was
/// started before it has taken effect. It waits only while the peer has about 4 MiB of them unread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_endpoint_notify(
    endpoint: Option<&ringway_endpoint>,
    data: *const c_void,
    len: usize,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let endpoint = &required(endpoint, "endpoint")?.endpoint;
        // SAFETY: the header's rule for pointers.
        let notice = unsafe { arguments::bytes(data, len, "data") }?;
        Ok(match Timeout::new(timeout)? {
            Timeout::Zero => endpoint.try_notify(notice),
            Timeout::After(time) => endpoint.notify_timeout(notice, time),
            Timeout::Never => endpoint.notify(notice),
        }?)
    })
}

/// Waits for the peer's next notice. It gives `RINGWAY_FINISHED` once the peer has closed and all
/// have been received.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_recv_notice(
    endpoint: Option<&ringway_endpoint>,
    timeout: ringway_duration,
    notice: Option<&mut MaybeUninit<*mut ringway_message>>,
) -> ringway_result {
    call(|| {
        let handle = output(notice, "notice")?;
        let endpoint = &required(endpoint, "endpoint")?.endpoint;
        let notice = match Timeout::new(timeout)? {
            Timeout::Zero => received_at_once(endpoint.try_recv_notice()),
            Timeout::After(time) => received(endpoint.recv_notice_timeout(time)),
            Timeout::Never => received(endpoint.recv_notice()),
        }?;
        *handle = new_handle(ringway_message::Notice(notice));
        Ok(())
    })
}

/// Revokes all grants, and waits until the transfers of both ends have completed and the peer has all
/// notices. It gives `RINGWAY_UNDELIVERED` after the timeout, or if the peer makes no progress for the
/// linger time, and that aborts the connection. To end without waiting, call `ringway_endpoint_free`.
/// It uses up the endpoint, even if delivery has failed.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_close(
    endpoint: Option<&mut Option<Box<ringway_endpoint>>>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let limit = Timeout::new(timeout)?.limit();
        let endpoint = take(endpoint, "endpoint")?.endpoint;
        Ok(match limit {
            Some(time) => endpoint.close_timeout(time),
            None => endpoint.close(),
        }?)
    })
}

/// Ends the connection at once, and uses up the endpoint. Transfers in flight fail at both ends.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_abort(
    endpoint: Option<&mut Option<Box<ringway_endpoint>>>,
) -> ringway_result {
    call(|| {
        take(endpoint, "endpoint")?.endpoint.abort();
        Ok(())
    })
}

/// Closes the endpoint in the background. `exit` waits for that, up to the linger time.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_free(endpoint: Option<Box<ringway_endpoint>>) {
    boundary::free(endpoint);
}
