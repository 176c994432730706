//! A connection's handle: splitting it, and ending it. Its other calls are in the files beside this one.

mod borrowed;
mod state;

// The header has the calls in this order.
pub mod send;

pub mod recv;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use borrowed::Borrowed;
use ringway::{Connection, Interest, Message, Pollable};
use state::State;
pub(crate) use state::{Halves, with_halves};

use crate::arguments::{self, new_handle, output, required, take};
use crate::boundary::{self, Result, call, get};
use crate::info::ringway_info;
use crate::pool::ringway_pool;
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// A two-way channel for messages, or one half of one. Messages arrive whole, once and in order, or
/// the connection ends with an error.
#[derive(Debug)]
pub struct ringway_connection {
    state: State,
    borrowed: Borrowed,
    /// The last borrowed message whose bytes the receiver had inside itself; see `lend_boxed`.
    boxed_message: Option<Box<Message>>,
    info: Arc<ringway_info>,
}

impl ringway_connection {
    pub(crate) fn new_handle(connection: Connection) -> *mut Self {
        let info = ringway_info::new(connection.info());
        new_handle(Self {
            state: State::new(Halves::Both(connection)),
            borrowed: Borrowed::None,
            boxed_message: None,
            info,
        })
    }

    /// Runs a receiving call, which gives back the message that was borrowed.
    #[inline(always)]
    fn receive<'a, T>(&'a mut self, call: impl FnOnce(&'a mut Halves) -> Result<T>) -> Result<T> {
        let halves = self.state.halves_mut()?;
        self.borrowed.before_receive(halves, &self.info.info)?;
        // One that fails has searched for a message, and may have armed the descriptor.
        call(halves).inspect_err(|_| self.borrowed = Borrowed::None)
    }

    /// Lends a short copy, such as `Config::untrusted` makes, from a box. It must not stay inside the halves,
    /// since a send takes those as `&mut` and may be given these bytes.
    #[inline(never)]
    fn lend_boxed(&mut self, message: Message) -> &[u8] {
        self.borrowed = Borrowed::Small;
        match &mut self.boxed_message {
            Some(boxed) => {
                **boxed = message;
                boxed
            }
            none => none.insert(Box::new(message)),
        }
    }

    pub(crate) fn arm(&mut self, interest: Interest) -> Result<Interest> {
        let halves = self.state.halves_mut()?;
        if interest.contains(Interest::READABLE) || interest.contains(Interest::URGENT) {
            self.borrowed.before_arm(halves, &self.info.info)?;
        }
        Ok(with_halves!(halves, [Both, Sender, Receiver], |half| half.arm(interest))?)
    }
}

/// The halves of the argument `connection`.
pub(crate) fn halves(connection: Option<&ringway_connection>) -> Result<&Halves> {
    required(connection, "connection")?.state.halves()
}

/// The halves of the argument `connection`.
#[inline(always)]
pub(crate) fn halves_mut(connection: Option<&mut ringway_connection>) -> Result<&mut Halves> {
    required(connection, "connection")?.state.halves_mut()
}

/// Moves a whole connection out of `halves`, and leaves a single half where it is.
pub(crate) fn take_both(halves: &mut Halves) -> Result<Connection> {
    match std::mem::take(halves) {
        Halves::Both(connection) => Ok(connection),
        half => {
            *halves = half;
            Err(halves.wrong_half())
        }
    }
}

/// What the two ends agreed on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_info(
    connection: Option<&ringway_connection>,
) -> *const ringway_info {
    get(|| Ok(Arc::as_ptr(&required(connection, "connection")?.info)))
}

/// Gives a handle to the pool whose buffers this connection sends and receives with no copy.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_pool(
    connection: Option<&ringway_connection>,
    pool: Option<&mut MaybeUninit<*mut ringway_pool>>,
) -> ringway_result {
    call(|| {
        let pool = output(pool, "pool")?;
        let own = with_halves!(halves(connection)?, [Both, Sender, Receiver], |half| half.pool());
        *pool = new_handle(ringway_pool(own.clone()));
        Ok(())
    })
}

/// Moves the receiving half to a handle of its own, so that one thread can send while another
/// receives. `connection` keeps the sending half. A call of the wrong half gives
/// `RINGWAY_INVALID_INPUT`. The connection's descriptor is closed, and each half has its own.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_split(
    connection: Option<&mut ringway_connection>,
    receiver: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        let handle = output(receiver, "receiver")?;
        let connection = required(connection, "connection")?;
        let halves = connection.state.halves_mut()?;
        let (sender, receiver) = take_both(halves)?.into_split();
        *halves = Halves::Sender(sender);
        let info = ringway_info::new(receiver.info());
        let state = State::new(Halves::Receiver(receiver));
        let borrowed = std::mem::take(&mut connection.borrowed);
        *handle = new_handle(ringway_connection { state, borrowed, boxed_message: None, info });
        Ok(())
    })
}

/// Finishes sending, discards input, and waits until the peer can read everything without this end.
/// It gives `RINGWAY_UNDELIVERED` after the timeout, or if the peer makes no progress for the linger
/// time, and the rest is then lost. That holds for `RINGWAY_NO_WAIT` too: to end without waiting, call
/// `ringway_connection_free`. It uses up the connection, even if delivery has failed. A receiving half
/// is only freed.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_close(
    connection: Option<&mut Option<Box<ringway_connection>>>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let limit = Timeout::new(timeout)?.limit();
        let halves = take(connection, "connection")?.state.take_halves()?;
        if matches!(halves, Halves::Receiver(_)) {
            return Ok(());
        }
        Ok(with_halves!(halves, [Both, Sender], |half| match limit {
            Some(time) => half.close_timeout(time),
            None => half.close(),
        })?)
    })
}

/// Ends both directions at once, and uses up the connection. The peer reads a prefix of what was
/// sent, and then gets `RINGWAY_PEER_LOST`, with the first 256 bytes of `reason` unless they are lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_abort(
    connection: Option<&mut Option<Box<ringway_connection>>>,
    reason: *const c_void,
    len: usize,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers. The copy is for a reason that the connection has lent.
        let reason = unsafe { arguments::bytes(reason, len, "reason") }?.to_vec();
        let halves = take(connection, "connection")?.state.take_halves()?;
        with_halves!(halves, [Both, Sender, Receiver], |half| half.abort_with(&reason));
        Ok(())
    })
}

/// Ends the connection in order, and never waits. Delivery goes on in the background, and `exit`
/// waits for it, up to the linger time. The peer of a connection that is neither freed nor closed
/// when the process ends gets `RINGWAY_PEER_LOST`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_free(connection: Option<Box<ringway_connection>>) {
    boundary::free(connection);
}
