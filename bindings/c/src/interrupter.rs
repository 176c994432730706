//! Ending a wait from another thread, or from a signal handler.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ringway::Interrupter;

use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, call};
use crate::connection::{halves, ringway_connection, with_halves};
use crate::listener::ringway_listener;
use crate::result::ringway_result;
use crate::signal_relay::SignalRelay;

/// Lets any thread end a wait of a connection or a listener. It keeps neither open, and does nothing
/// once that has gone, or in a forked child.
#[derive(Debug)]
pub struct ringway_interrupter {
    interrupter: Interrupter,
    relay: Option<SignalRelay>,
}

impl ringway_interrupter {
    fn new_handle(interrupter: Interrupter) -> *mut Self {
        new_handle(Self { interrupter, relay: None })
    }
}

/// Makes an interrupter for the calls of this connection or half. One that was made before
/// `ringway_connection_split` interrupts both halves.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_interrupter(
    connection: Option<&ringway_connection>,
    interrupter: Option<&mut MaybeUninit<*mut ringway_interrupter>>,
) -> ringway_result {
    call(|| {
        let handle = output(interrupter, "interrupter")?;
        let interrupter =
            with_halves!(halves(connection)?, [Both, Sender, Receiver], |half| half.interrupter());
        *handle = ringway_interrupter::new_handle(interrupter);
        Ok(())
    })
}

/// Makes an interrupter for `ringway_listener_accept` and `ringway_listener_request`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_interrupter(
    listener: Option<&ringway_listener>,
    interrupter: Option<&mut MaybeUninit<*mut ringway_interrupter>>,
) -> ringway_result {
    call(|| {
        let handle = output(interrupter, "interrupter")?;
        *handle =
            ringway_interrupter::new_handle(required(listener, "listener")?.listener.interrupter());
        Ok(())
    })
}

/// Makes one call give `RINGWAY_INTERRUPTED`: the one that is waiting, or else the next that has to
/// wait. That call sends and consumes nothing. To stop a loop that may never wait, set a flag as well.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_interrupter_interrupt(
    interrupter: Option<&ringway_interrupter>,
) -> ringway_result {
    call(|| {
        let handle = required(interrupter, "interrupter")?;
        match &handle.relay {
            Some(relay) => relay.interrupt(),
            None => handle.interrupter.interrupt(),
        }
        Ok(())
    })
}

/// Lets a signal handler call `ringway_interrupter_interrupt` with this interrupter. No other call of
/// Ringway is async-signal-safe. It starts a thread, which passes each interrupt on a moment later.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_interrupter_make_signal_safe(
    interrupter: Option<&mut ringway_interrupter>,
) -> ringway_result {
    call(|| {
        let handle = required(interrupter, "interrupter")?;
        if handle.relay.is_none() {
            handle.relay = Some(SignalRelay::start(handle.interrupter.clone())?);
        }
        Ok(())
    })
}

/// Ends the connection as `ringway_connection_abort` does, and its calls give `RINGWAY_ABORTED`. For
/// a listener, every wait gives that from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_interrupter_abort(
    interrupter: Option<&ringway_interrupter>,
    reason: *const c_void,
    len: usize,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers.
        let reason = unsafe { arguments::bytes(reason, len, "reason") }?;
        required(interrupter, "interrupter")?.interrupter.abort_with(reason);
        Ok(())
    })
}

/// Frees the interrupter.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_interrupter_free(interrupter: Option<Box<ringway_interrupter>>) {
    boundary::free(interrupter);
}
