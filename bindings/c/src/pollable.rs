//! Descriptors for an event loop of the application's own.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use ringway::{Interest, Pollable};

use crate::arguments::{optional_output, required};
use crate::boundary::{Failure, Result, call};
use crate::connect::ringway_connecting;
use crate::connection::{halves_mut, ringway_connection, with_halves};
use crate::listener::ringway_listener;
use crate::result::ringway_result;
use crate::rma::endpoint::ringway_endpoint;

/// What to wait for: any of `RINGWAY_INTEREST_...`, joined with `|`.
pub type ringway_interest = u32;
/// A message or a notice can be received, a request accepted, or a connect finished.
pub const RINGWAY_INTEREST_READABLE: ringway_interest = 1;
/// The send that last gave `RINGWAY_WOULD_BLOCK` would now succeed.
pub const RINGWAY_INTEREST_WRITABLE: ringway_interest = 2;
/// An urgent message waits, or the sender has no room left.
pub const RINGWAY_INTEREST_URGENT: ringway_interest = 4;
/// A pool buffer has come back. On an endpoint: a transfer or a revocation has completed, or a grant
/// has arrived.
pub const RINGWAY_INTEREST_COMPLETED: ringway_interest = 8;

const INTERESTS: [(ringway_interest, Interest); 4] = [
    (RINGWAY_INTEREST_READABLE, Interest::READABLE),
    (RINGWAY_INTEREST_WRITABLE, Interest::WRITABLE),
    (RINGWAY_INTEREST_URGENT, Interest::URGENT),
    (RINGWAY_INTEREST_COMPLETED, Interest::COMPLETED),
];

fn to_bits(interest: Interest) -> ringway_interest {
    INTERESTS.iter().filter(|(_, one)| interest.contains(*one)).map(|(bit, _)| bit).sum()
}

fn from_bits(bits: ringway_interest) -> Result<Interest> {
    let mut interest = Interest::NONE;
    for (bit, one) in INTERESTS {
        if bits & bit != 0 {
            interest |= one;
        }
    }
    if to_bits(interest) == bits {
        Ok(interest)
    } else {
        Err(Failure::unknown("ringway_interest", bits))
    }
}

/// The body of a `_descriptor` function. `find` gets the descriptor from the handle.
fn give_descriptor(
    fd: Option<&mut MaybeUninit<c_int>>,
    find: impl FnOnce() -> Result<c_int>,
) -> ringway_result {
    call(|| {
        let fd = required(fd, "fd")?.write(-1);
        *fd = find()?;
        Ok(())
    })
}

fn descriptor(source: &mut impl Pollable) -> Result<c_int> {
    Ok(source.descriptor()?.as_raw_fd())
}

/// The body of an `_arm` function. `arm` arms the handle.
fn give_ready(
    interest: ringway_interest,
    ready: Option<&mut MaybeUninit<ringway_interest>>,
    arm: impl FnOnce(Interest) -> Result<Interest>,
) -> ringway_result {
    call(|| {
        let ready = optional_output(ready);
        let found = arm(from_bits(interest)?)?;
        if let Some(ready) = ready {
            *ready = to_bits(found);
        }
        Ok(())
    })
}

/// The descriptor to watch for input (`POLLIN`), whatever you wait for, level- or edge-triggered. It
/// starts readable, and stays the same. Never read or close it, and stop watching it before you free
/// the handle. On a wake-up, make calls with `RINGWAY_NO_WAIT`. A send or a receive that gives
/// `RINGWAY_WOULD_BLOCK` arms the descriptor by itself. If you stop before that, call `_arm`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_descriptor(
    connection: Option<&mut ringway_connection>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringway_result {
    give_descriptor(fd, || {
        with_halves!(halves_mut(connection)?, [Both, Sender, Receiver], |half| descriptor(half))
    })
}

/// Has the descriptor become readable when something of `interest` is ready, in place of any earlier
/// interest. The end of the connection counts as ready. `ready` may be NULL, and gets what is ready now.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_arm(
    connection: Option<&mut ringway_connection>,
    interest: ringway_interest,
    ready: Option<&mut MaybeUninit<ringway_interest>>,
) -> ringway_result {
    give_ready(interest, ready, |interest| required(connection, "connection")?.arm(interest))
}

/// As `ringway_connection_descriptor`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_descriptor(
    listener: Option<&mut ringway_listener>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringway_result {
    give_descriptor(fd, || descriptor(&mut required(listener, "listener")?.listener))
}

/// As `ringway_connection_arm`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_listener_arm(
    listener: Option<&mut ringway_listener>,
    interest: ringway_interest,
    ready: Option<&mut MaybeUninit<ringway_interest>>,
) -> ringway_result {
    give_ready(interest, ready, |interest| {
        Ok(required(listener, "listener")?.listener.arm(interest)?)
    })
}

/// As `ringway_connection_descriptor`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connecting_descriptor(
    connecting: Option<&mut ringway_connecting>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringway_result {
    give_descriptor(fd, || descriptor(&mut required(connecting, "connecting")?.0))
}

/// As `ringway_connection_arm`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connecting_arm(
    connecting: Option<&mut ringway_connecting>,
    interest: ringway_interest,
    ready: Option<&mut MaybeUninit<ringway_interest>>,
) -> ringway_result {
    give_ready(interest, ready, |interest| {
        Ok(required(connecting, "connecting")?.0.arm(interest)?)
    })
}

/// As `ringway_connection_descriptor`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_descriptor(
    endpoint: Option<&mut ringway_endpoint>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringway_result {
    give_descriptor(fd, || descriptor(&mut required(endpoint, "endpoint")?.endpoint))
}

/// As `ringway_connection_arm`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_arm(
    endpoint: Option<&mut ringway_endpoint>,
    interest: ringway_interest,
    ready: Option<&mut MaybeUninit<ringway_interest>>,
) -> ringway_result {
    give_ready(interest, ready, |interest| {
        Ok(required(endpoint, "endpoint")?.endpoint.arm(interest)?)
    })
}
