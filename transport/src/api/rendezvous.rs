//! Two equals that name each other.
//!
//! Each draws a random number, listens, and asks the other address for its number, which comes in a
//! rejection together with the user data. Then the higher one connects. Invariant: a side accepts only
//! the number that it has itself fetched from the address that it names, and only if that is the
//! higher. So there is one connection, to the right peer, however the addresses are spelled.

use std::time::{Duration, Instant};

use super::{Connecting, Connection, Listener, Request};
use crate::address::Address;
use crate::config::Config;
use crate::conn::{EventSource, Interest};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{READABLE, SharedFd, WaitSet, earlier, is_ready};
use crate::sys::linux::process::unique;
use crate::wire::user_data::UserData;

const MAGIC: &[u8; 8] = b"RWEQUAL1";
/// The pause between attempts doubles within these bounds. The other side's first call ends it.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The magic and a number. Then comes, in a request, the number that the caller has fetched from here
/// if it has, and in a rejection the user data.
fn card(number: u64, data: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &number.to_le_bytes(), data].concat()
}

fn read_card(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (number, data) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    Some((u64::from_le_bytes(*number), data))
}

struct Meeting<'a> {
    remote: &'a Address,
    config: &'a Config,
    number: u64,
    /// The number and user data at the remote address.
    theirs: Option<(u64, UserData)>,
    call: Option<Connecting>,
    next_call: Option<Instant>,
    pause: Duration,
    last_failure: Option<Error>,
}

impl Meeting<'_> {
    fn answer(&mut self, mut request: Request) -> Result<Option<Connection>> {
        let (caller, knows) = read_card(request.user_data()).unzip();
        let knows_us = knows == Some(&self.number.to_le_bytes());
        match &self.theirs {
            Some((number, data))
                if caller == Some(*number) && knows_us && *number > self.number =>
            {
                request.set_user_data(data);
                return match request.accept_with(&self.config.user_data) {
                    // It gave up, or was told to ask in another mode.
                    Err(error) if error.kind() == ErrorKind::PeerLost => Ok(None),
                    accepted => accepted.map(Some),
                };
            }
            Some((number, _)) if caller == Some(*number) => {}
            // It has just come up, or come back as another.
            _ if caller.is_some() => self.next_call = Some(Instant::now()),
            _ => return request.reject(b"this address waits for one peer").map(|()| None),
        }
        request.reject(&card(self.number, &self.config.user_data)).map(|()| None)
    }

    fn call(&mut self) -> Result<Option<Connection>> {
        if self.call.is_none() && self.next_call.take_if(|at| *at <= Instant::now()).is_some() {
            let fetched = self.theirs.as_ref().map_or(0, |(number, _)| *number).to_le_bytes();
            let config = self.config.clone().user_data(card(self.number, &fetched));
            self.call = Some(Connecting::start_with(self.remote, &config)?);
        }
        let Some(outcome) = self.call.as_mut().and_then(|call| call.try_wait().transpose()) else {
            return Ok(None);
        };
        self.call = None;
        let stranger = || {
            let text = "an ordinary listener is there; both sides must call `rendezvous`";
            Err(Error::new(ErrorKind::Incompatible, text).about(self.remote))
        };
        let error = match outcome {
            Ok(connection) if self.theirs.is_some() => return Ok(Some(connection)),
            Ok(_) => return stranger(),
            Err(error) => error,
        };
        use ErrorKind::{PeerLost, Refused, Rejected, TimedOut, Unreachable};
        match (error.kind(), error.rejection().and_then(read_card)) {
            (_, Some((number, _))) if number == self.number => {
                return Err(Error::invalid("that is this side's own address").about(self.remote));
            }
            (_, Some((number, data))) => {
                if self.theirs.replace((number, data.into())).is_none() {
                    self.pause = FIRST_PAUSE;
                }
                self.last_failure = None;
                if number > self.number {
                    return Ok(None);
                }
            }
            (Rejected, None) => return stranger(),
            (Refused | Unreachable | PeerLost | TimedOut, _) => self.last_failure = Some(error),
            _ => return Err(error),
        }
        self.next_call.get_or_insert(Instant::now() + self.pause);
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
        Ok(None)
    }

    fn timed_out(&self) -> Error {
        let why = match &self.last_failure {
            Some(error) => error.to_string(),
            None => "it does not name this side's address, or cannot reach it".into(),
        };
        let time = self.config.connect_timeout;
        let text = format!("no rendezvous within {time:?} (Config::connect_timeout): {why}");
        Error::new(ErrorKind::TimedOut, text).about(self.remote)
    }
}

/// Blocks until the two have met, or `cancel` is readable.
pub(crate) fn meet(
    local: &str,
    remote: &str,
    config: &Config,
    cancel: Option<SharedFd>,
) -> Result<Connection> {
    let (remote, start) = (remote.parse::<Address>()?, Instant::now());
    if local.parse::<Address>()?.backend() != remote.backend() {
        return Err(Error::invalid(format_args!("{local} and {remote} have different back ends")));
    }
    let listener = Listener::bind_with(local, config)?;
    let deadline = start.checked_add(config.connect_timeout);
    let mut meeting = Meeting {
        remote: &remote,
        config,
        number: unique(),
        theirs: None,
        call: None,
        next_call: Some(start),
        pause: FIRST_PAUSE,
        last_failure: None,
    };
    loop {
        let answered = listener.try_request()?.map_or(Ok(None), |request| meeting.answer(request));
        if let Some(connection) = answered?.map_or_else(|| meeting.call(), |made| Ok(Some(made)))? {
            return Ok(connection);
        }
        let cancelled = cancel.as_ref().is_some_and(|cancel| is_ready(cancel, READABLE));
        if cancelled || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(meeting.timed_out());
        }
        let mut waits = WaitSet::default();
        listener.watch(&mut waits);
        cancel.iter().for_each(|cancel| waits.add(cancel.clone(), READABLE));
        match meeting.call.as_mut().map(|call| call.park(Interest::READABLE, &mut waits)) {
            Some(Interest::NONE) => waits.wait(deadline),
            Some(_) => {}
            None => waits.wait(earlier(deadline, meeting.next_call)),
        }
    }
}

impl Connection {
    /// Connects two equals. Each calls this with its own address and the other's, in any order or at
    /// once, and both get the same single connection. Each must be able to reach the other. It blocks
    /// for [`Config::connect_timeout`] at most, and listens at `local` only meanwhile.
    ///
    /// ```
    /// use ringway::Connection;
    ///
    /// let [a, b] = ["a", "b"].map(|name| format!("shm://{name}-{}", std::process::id()));
    /// let (mut left, mut right) = std::thread::scope(|scope| {
    ///     let right = scope.spawn(|| Connection::rendezvous(&b, &a).unwrap());
    ///     (Connection::rendezvous(&a, &b).unwrap(), right.join().unwrap())
    /// });
    /// left.send(b"hello")?;
    /// assert_eq!(&right.recv()?.unwrap()[..], b"hello");
    /// # Ok::<(), ringway::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if the other does not come,
    /// [`Incompatible`](ErrorKind::Incompatible) if an ordinary listener is at `remote` or a side
    /// lacks a feature that the other requires, or as for [`Listener::bind`] and [`connect`](Self::connect).
    pub fn rendezvous(local: impl AsRef<str>, remote: impl AsRef<str>) -> Result<Self> {
        Self::rendezvous_with(local, remote, &Config::default())
    }

    /// Like [`rendezvous`](Self::rendezvous), with settings. Each side finds the other's
    /// [`Config::user_data`] in [`Info::peer_data`](crate::Info::peer_data). Anyone who can reach
    /// `local` can read it too.
    ///
    /// # Errors
    /// As for `rendezvous`.
    pub fn rendezvous_with(
        local: impl AsRef<str>,
        remote: impl AsRef<str>,
        config: &Config,
    ) -> Result<Self> {
        meet(local.as_ref(), remote.as_ref(), config, None)
    }
}
