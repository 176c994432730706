//! The events that a handler is called with.

use crate::address::Address;
use crate::api::{MessageRef, Request};
use crate::backend::Credentials;
use crate::config::Config;
use crate::conn::Ticket;
use crate::error::Result;
use crate::pool::SharedBuf;
use crate::wire::user_data::UserData;

/// What has happened to one connection. A handler may ignore any of these.
///
/// An accepted connection begins with `Request`, and then goes on as one that connected does. Every
/// connection ends with exactly one `Closed`, even if it was never established.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A client asks to connect. It is accepted after the callback, unless that rejects it.
    Request(&'a mut Admission),
    /// Messages can flow.
    Established,
    /// A message, borrowed where it landed. [`MessageRef::into_owned`] makes it an owned one.
    Message(MessageRef<'a>),
    /// A send was refused as [`Full`](crate::ErrorKind::Full), and is worth trying again.
    Writable,
    /// The peer has released a payload from [`try_send_shared`](super::Context::try_send_shared).
    /// One that the peer still holds at `Closed` is not reported, and goes back to its pool later.
    #[non_exhaustive]
    SendCompleted {
        /// What the send returned.
        ticket: Ticket,
        /// The payload. With no other clone left, [`SharedBuf::try_reclaim`] makes it writable.
        payload: SharedBuf,
    },
    /// The time given to [`set_timer`](super::Context::set_timer) has come.
    Timer,
    /// [`Handle::notify`](super::Handle::notify) was called.
    Notified,
    /// The peer has finished sending, and all its messages have been shown. The connection now closes
    /// in order, unless the handler calls [`keep_open`](super::Context::keep_open).
    Finished,
    /// The reactor is shutting down. The connection works until it is closed, or until the grace
    /// period ends.
    Stopping,
    /// The RDMA device is gone. `Closed` follows.
    DeviceRemoved,
    /// The last event, after which the state is dropped. `Ok` means an orderly close, with all that
    /// was sent or queued delivered, unless the peer closed first and left it unread.
    ///
    /// A listener's failure, such as running out of file descriptors, comes as this event alone.
    Closed(Result<()>),
}

/// A client's request, and the answer that it will get when the callback returns.
#[derive(Debug)]
pub struct Admission {
    pub(super) request: Request,
    /// `Ok` accepts with a reply, and `Err` rejects with a reason.
    pub(super) answer: Result<UserData, UserData>,
    /// From `place_on`.
    pub(super) core: Option<usize>,
}

impl Admission {
    pub(super) fn new(request: Request) -> Self {
        Self { request, answer: Ok(UserData::default()), core: None }
    }

    /// Exactly the bytes that the client set with [`Config::user_data`].
    pub fn user_data(&self) -> &[u8] {
        self.request.user_data()
    }

    /// The client's address; see [`Info::peer_addr`](crate::Info::peer_addr).
    pub fn peer_addr(&self) -> &Address {
        self.request.peer_addr()
    }

    /// Who the client is, on shared memory; see [`Info::peer_credentials`](crate::Info::peer_credentials).
    pub fn peer_credentials(&self) -> Option<Credentials> {
        self.request.peer_credentials()
    }

    /// The client's certificates; see [`Info::peer_certificates`](crate::Info::peer_certificates).
    pub fn peer_certificates(&self) -> &[Vec<u8>] {
        self.request.peer_certificates()
    }

    /// Accepts with bytes that the client finds in [`Info::peer_data`](crate::Info::peer_data).
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) over the limit of [`Request::accept_with`], which rejects the client.
    pub fn accept_with(&mut self, reply: &[u8]) -> Result<()> {
        self.answer = Err(UserData::default());
        self.request.check_answer_data("a reply", reply)?;
        self.answer = Ok(reply.into());
        Ok(())
    }

    /// Rejects with bytes that the client finds in [`Error::rejection`](crate::Error::rejection).
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) over the limit of [`Request::accept_with`], which rejects the client
    /// without the reason.
    pub fn reject(&mut self, reason: &[u8]) -> Result<()> {
        self.answer = Err(UserData::default());
        self.request.check_answer_data("a rejection", reason)?;
        self.answer = Err(reason.into());
        Ok(())
    }

    /// Gives this connection other settings than the listener's. See [`Request::config`] for those that stay
    /// the listener's.
    pub fn set_config(&mut self, config: &Config) {
        self.request.config = config.clone();
    }

    /// Moves the connection and its state to `core` before it is accepted. A core that is not the
    /// reactor's refuses the client, and `Closed` says so.
    pub fn place_on(&mut self, core: usize) {
        self.core = Some(core);
    }
}
