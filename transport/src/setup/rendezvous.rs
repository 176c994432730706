//! Connecting two peers that name each other, with neither of them the designated listener.
//!
//! Each side draws a random id, listens, and connects to the other address. That first request is
//! rejected, and the rejection carries the other side's id and user data. Then the side with the
//! higher id connects again, and is accepted.
//!
//! Invariant: a side accepts only the id that it has itself fetched from the address that it names,
//! and only if that id is the higher one. So there is one connection, to the right peer, however the
//! addresses are spelled.

use std::time::{Duration, Instant};

use super::connector::Connector;
use super::incoming::Incoming;
use super::listener::BoundListener;
use crate::address::{Address, Scheme};
use crate::backend::ConnParts;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::{READABLE, SharedFd, WaitSet, earlier, is_ready};
use crate::sys::linux::process::unique;
use crate::timeout::Timeout;
use crate::wire::user_data::UserData;

/// Marks the user data of a request or a rejection as part of a rendezvous.
const MAGIC: &[u8; 8] = b"RWEQUAL1";
/// The delay between attempts to connect doubles within these bounds. The peer's first request ends
/// the delay early.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(1);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);

/// The user data of a request or a rejection: the magic, the sender's id, and `rest`. In a request,
/// `rest` is the receiver's id if the sender has fetched it, else 0. In a rejection, `rest` is the
/// application's user data.
fn encode_id(id: u64, rest: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &id.to_le_bytes(), rest].concat()
}

/// How many bytes a rejection may have before the application's user data, in answer to a request with `data`.
pub(super) fn rejection_prefix_len(data: &[u8]) -> usize {
    if decode_id(data).is_some() { MAGIC.len() + size_of::<u64>() } else { 0 }
}

fn decode_id(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (id, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    Some((u64::from_le_bytes(*id), rest))
}

/// What the last rejection from the remote address carried.
struct RemotePeer {
    id: u64,
    user_data: UserData,
}

struct Rendezvous<'a> {
    remote: &'a Address,
    config: &'a Config,
    close: fn(ConnParts, &Config),
    our_id: u64,
    peer: Option<RemotePeer>,
    /// The attempt that is under way.
    connector: Option<Connector>,
    /// When to start the next attempt. `None` while it is the peer's turn to connect.
    next_attempt: Option<Instant>,
    retry_delay: Duration,
    /// Why the last attempt did not reach the peer, for the text of a timeout.
    last_error: Option<Error>,
}

impl Rendezvous<'_> {
    /// Accepts the peer's final request, and rejects any other.
    fn handle_request(&mut self, mut incoming: Incoming) -> Result<Option<ConnParts>> {
        let Some((client_id, fetched_id)) = decode_id(incoming.user_data()) else {
            incoming.reject(b"this address waits for one peer")?;
            return Ok(None);
        };
        let knows_our_id = fetched_id == self.our_id.to_le_bytes();
        match self.peer.as_ref().filter(|peer| peer.id == client_id) {
            Some(peer) if knows_our_id && peer.id > self.our_id => {
                // The connection shows this as `Info::peer_data`.
                incoming.set_user_data(peer.user_data.clone());
                return match incoming.accept(&self.config.user_data, self.config) {
                    // The peer gave up, or was told to ask in another RDMA mode.
                    Err(error) if error.kind() == ErrorKind::PeerLost => Ok(None),
                    // The peer tries its next back end.
                    Err(error)
                        if error.kind() == ErrorKind::Unavailable
                            && self.remote.scheme() == Scheme::Auto =>
                    {
                        Ok(None)
                    }
                    accepted => accepted.map(Some),
                };
            }
            Some(_) => {}
            // The peer may have just started, or restarted with a new id. Fetch its id now.
            None => self.next_attempt = Some(Instant::now()),
        }
        incoming.reject(&encode_id(self.our_id, &self.config.user_data))?;
        Ok(None)
    }

    /// Starts an attempt to connect if one is due, and advances the attempt that is under way.
    fn step_connector(&mut self) -> Result<Option<ConnParts>> {
        if self.connector.is_none() && self.next_attempt.is_some_and(|at| at <= Instant::now()) {
            self.next_attempt = None;
            let fetched_id = self.peer.as_ref().map_or(0, |peer| peer.id);
            let request_data = encode_id(self.our_id, &fetched_id.to_le_bytes());
            let config = self.config.clone().user_data(request_data);
            self.connector = Some(Connector::new(self.remote.clone(), config));
        }
        let Some(connector) = &mut self.connector else { return Ok(None) };
        let Some(outcome) = connector.step().transpose() else { return Ok(None) };
        self.connector = None;
        match outcome {
            Ok(parts) if self.peer.is_some() => Ok(Some(parts)),
            // A peer in a rendezvous never accepts the first request.
            Ok(parts) => {
                (self.close)(parts, self.config);
                Err(self.ordinary_listener())
            }
            Err(error) => self.handle_connect_error(error).map(|()| None),
        }
    }

    /// Learns the peer's id from a rejection, and schedules the next attempt. Fails if trying again
    /// cannot help.
    fn handle_connect_error(&mut self, error: Error) -> Result<()> {
        use ErrorKind::{PeerLost, Refused, Rejected, TimedOut, Unreachable};
        if let Some((id, user_data)) = error.rejection().and_then(decode_id) {
            if id == self.our_id {
                return Err(
                    Error::invalid("that is this side's own address").with_subject(self.remote)
                );
            }
            if self.peer.is_none() {
                self.retry_delay = MIN_RETRY_DELAY;
            }
            self.peer = Some(RemotePeer { id, user_data: user_data.into() });
            self.last_error = None;
            if id > self.our_id {
                // The peer will make the final request.
                return Ok(());
            }
        } else {
            match error.kind() {
                Rejected => return Err(self.ordinary_listener()),
                Refused | Unreachable | PeerLost | TimedOut => self.last_error = Some(error),
                _ => return Err(error),
            }
        }
        self.next_attempt.get_or_insert(Instant::now() + self.retry_delay);
        self.retry_delay = (2 * self.retry_delay).min(MAX_RETRY_DELAY);
        Ok(())
    }

    fn ordinary_listener(&self) -> Error {
        let text = "an ordinary listener is there; both sides must call `rendezvous`";
        Error::new(ErrorKind::Incompatible, text).with_subject(self.remote)
    }

    fn timed_out(&self) -> Error {
        let why = match &self.last_error {
            Some(error) => error.to_string(),
            None => "it does not name this side's address, or cannot reach it".into(),
        };
        let time = self.config.connect_timeout;
        let text = format!("no rendezvous within {time:?} (Config::connect_timeout): {why}");
        Error::new(ErrorKind::TimedOut, text).with_subject(self.remote)
    }
}

/// Blocks until the two sides are connected, time is up, or `cancel` is readable.
///
/// If an ordinary listener is at `remote` and accepts us, that connection is passed to `close`, so that
/// the listener's application sees an orderly end.
pub(crate) fn rendezvous(
    local: &str,
    remote: &str,
    config: &Config,
    cancel: Option<SharedFd>,
    close: fn(ConnParts, &Config),
) -> Result<ConnParts> {
    let start = Instant::now();
    let remote: Address = remote.parse()?;
    let local_address: Address = local.parse()?;
    if local_address.backend() != remote.backend() {
        return Err(Error::invalid(format_args!("{local} and {remote} have different back ends")));
    }
    let listener = BoundListener::bind(&local_address, config)?;
    let deadline = start.checked_add(config.connect_timeout);
    let mut state = Rendezvous {
        remote: &remote,
        config,
        close,
        our_id: unique(),
        peer: None,
        connector: None,
        next_attempt: Some(start),
        retry_delay: MIN_RETRY_DELAY,
        last_error: None,
    };
    loop {
        if let Some(incoming) = listener.next_incoming(&mut Timeout::Zero)?
            && let Some(parts) = state.handle_request(incoming)?
        {
            return Ok(parts);
        }
        if let Some(parts) = state.step_connector()? {
            return Ok(parts);
        }
        let is_cancelled = cancel.as_ref().is_some_and(|cancel| is_ready(cancel, READABLE));
        if is_cancelled || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(state.timed_out());
        }
        let mut waits = WaitSet::default();
        listener.add_waits(&mut waits);
        if let Some(cancel) = &cancel {
            waits.add(cancel.clone(), READABLE);
        }
        let next_step = match &state.connector {
            Some(connector) => connector.add_waits(&mut waits),
            None => state.next_attempt,
        };
        waits.wait(earlier(deadline, next_step));
    }
}
