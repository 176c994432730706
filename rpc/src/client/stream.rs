//! The blocking client's handle for a call with streams.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use ringway::{Message, SharedBuf, TryRecv};

use super::blocking::Client;
use super::driver::Mode;
use super::table::{CallId, CallState};
use crate::codec::{Decoder, Encoder};
use crate::error::{Error, ErrorKind, Result};
use crate::metadata::Metadata;
use crate::stream::{Channel, Gatherer, StreamReceiver, StreamSender, poll_now};
use crate::time_slice::TimeSlice;
use crate::wire::{FIELD_PREFIX_LEN, HEADER_LEN, Header, Kind};

/// The two streams of one call of a blocking [`Client`], which sends items `I` and receives items `O`.
///
/// The client has no thread, so each method takes it, or the client of a declared service that wraps it. Other
/// calls and streams can be used in between. Dropping the handle cancels the call, during the client's next method.
///
/// A server that answers each item stops taking them while a window of its answers is not received. So receive as
/// you send, or use [`try_send`](Self::try_send).
///
/// ```
/// use ringway_rpc::{Client, Request, Router, Server};
///
/// let router = Router::new().stream(1, async |_call, mut input, mut output| {
///     while let Some(item) = input.recv().await? {
///         output.send(&item.to_ascii_uppercase()).await?;
///     }
///     Ok(())
/// });
/// let server = Server::bind("shm://", router)?;
/// let mut client = Client::connect(server.local_addr())?;
///
/// let mut stream = client.open(Request::new(1, ""));
/// stream.send(&mut client, b"one")?;
/// stream.finish(&mut client)?;
/// assert_eq!(stream.recv_ref(&mut client)?, Some(&b"ONE"[..]));
/// assert_eq!(stream.recv_ref(&mut client)?, None);
/// # Ok::<(), ringway_rpc::Error>(())
/// ```
#[must_use = "dropping it cancels the call"]
pub struct ClientStream<I: ?Sized = [u8], O = Vec<u8>> {
    /// First, so that a drop cancels the call before it breaks the sender off.
    receiver: StreamReceiver<O>,
    sender: StreamSender<I>,
    /// After each slice of sends, the client reads what has come, and so learns if the call has ended.
    slice: TimeSlice,
    /// Taken from the channel, so that most sends need no lock.
    credit: usize,
}

impl<I: ?Sized, O> ClientStream<I, O> {
    pub(super) fn new(channel: Arc<Channel>, encoder: Encoder<I>, decoder: Decoder<O>) -> Self {
        Self {
            receiver: StreamReceiver::new(channel.clone(), decoder, None),
            sender: StreamSender::new(channel, encoder, None),
            slice: TimeSlice::default(),
            credit: 0,
        }
    }

    /// Sends an item. It blocks until the stream has credit, and the connection has taken the item.
    ///
    /// # Errors
    /// As for [`StreamSender::send`]. [`InvalidInput`](ErrorKind::InvalidInput) for another client than its own.
    #[inline]
    pub fn send(&mut self, client: &mut impl AsMut<Client>, item: &I) -> Result<()> {
        self.send_in(Mode::Blocking, client.as_mut(), item)
    }

    /// Sends each of `items`; see [`StreamSender::send_all`].
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn send_all(
        &mut self,
        client: &mut impl AsMut<Client>,
        items: impl IntoIterator<Item: Borrow<I>>,
    ) -> Result<()> {
        let client = client.as_mut();
        self.check_client_of_send(client)?;
        let mut gatherer = Gatherer::new(items.into_iter());
        while self
            .queue(Mode::Blocking, client, |cx, sender| gatherer.poll_step(cx, sender))?
            .is_some()
        {
            if self.slice.is_over_after_step() {
                client.read_arrived();
            }
        }
        Ok(())
    }

    /// Like [`send`](Self::send), but never blocks. If the connection is full, the item goes during a later method.
    ///
    /// # Errors
    /// As for `send`, and [`Full`](ErrorKind::Full) if the stream has no credit.
    pub fn try_send(&mut self, client: &mut impl AsMut<Client>, item: &I) -> Result<()> {
        self.send_in(Mode::NonBlocking, client.as_mut(), item)
    }

    /// Puts a pool buffer beside the item of the next send; see [`StreamSender::attach`].
    pub fn attach(&mut self, attachment: impl Into<SharedBuf>) -> &mut Self {
        self.sender.attach(attachment);
        self
    }

    /// Tells the server that no more items come, and never blocks. Receiving goes on.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for another client than its own.
    pub fn finish(&mut self, client: &mut impl AsMut<Client>) -> Result<()> {
        let client = client.as_mut();
        self.check_client(client)?;
        self.put_back_credit();
        self.sender.channel.end_sender(Ok(()));
        client.send_backlog();
        Ok(())
    }

    /// Blocks for the next item. It is `None` once the call has ended in success.
    ///
    /// # Errors
    /// As for [`StreamReceiver::recv`]. [`InvalidInput`](ErrorKind::InvalidInput) for another client than its own.
    #[inline]
    pub fn recv(&mut self, client: &mut impl AsMut<Client>) -> Result<Option<O>> {
        let has_item = self.advance(Mode::Blocking, client.as_mut())? == Poll::Ready(true);
        self.receiver.decode_if(has_item)
    }

    /// Like [`recv`](Self::recv), but lends the item's bytes, which have no alignment, and decodes nothing.
    ///
    /// # Errors
    /// As for `recv`.
    #[inline]
    pub fn recv_ref(&mut self, client: &mut impl AsMut<Client>) -> Result<Option<&[u8]>> {
        let has_item = self.advance(Mode::Blocking, client.as_mut())? == Poll::Ready(true);
        Ok(has_item.then(|| self.receiver.item()))
    }

    /// Like [`recv`](Self::recv), but never blocks.
    ///
    /// # Errors
    /// As for `recv`.
    pub fn try_recv(&mut self, client: &mut impl AsMut<Client>) -> Result<TryRecv<O>> {
        let Poll::Ready(has_item) = self.advance(Mode::NonBlocking, client.as_mut())? else {
            return Ok(TryRecv::Empty);
        };
        Ok(self.receiver.decode_if(has_item)?.map_or(TryRecv::Closed, TryRecv::Message))
    }

    /// [Finishes](Self::finish), and blocks for the one item with which a method answers a stream from the client.
    ///
    /// # Errors
    /// As for [`StreamReceiver::reply`].
    pub fn reply(&mut self, client: &mut impl AsMut<Client>) -> Result<O> {
        self.finish(client)?;
        let item = self.recv(client)?;
        let attachment = self.take_attachment();
        let has_more = self.recv_ref(client)?.is_some();
        self.receiver.only_item(item, attachment, has_more)
    }

    /// Takes the attachment of the item that was last received, with no copy.
    pub fn take_attachment(&mut self) -> Option<Message> {
        self.receiver.take_attachment()
    }

    /// The metadata of the reply that has ended the call. Until then it is empty.
    pub fn metadata(&self) -> Metadata {
        self.receiver.metadata()
    }

    /// Cancels the call, and tells the server now. It never blocks.
    pub fn cancel(self, client: &mut impl AsMut<Client>) {
        drop(self);
        client.as_mut().send_backlog();
    }

    #[inline]
    fn check_client(&self, client: &Client) -> Result<()> {
        if client.session.multiplexer.owns(&self.sender.channel) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidInput, "the stream belongs to another client"))
    }

    /// Like any failure of a send, this one drops the send's attachment.
    #[inline]
    fn check_client_of_send(&mut self, client: &Client) -> Result<()> {
        self.check_client(client).inspect_err(|_| self.sender.next_attachment = None)
    }

    #[inline]
    fn send_in(&mut self, mode: Mode, client: &mut Client, item: &I) -> Result<()> {
        self.check_client_of_send(client)?;
        if self.slice.is_over_after_step() {
            client.read_arrived();
        }
        if self.sender.next_attachment.is_none() && self.try_write(client, item)? {
            return Ok(());
        }
        let mut attachment = self.sender.next_attachment.take();
        self.queue(mode, client, |cx, sender| sender.poll_send(cx, item, &mut attachment)).map(drop)
    }

    /// Writes `item` straight to the connection, if that is possible now.
    #[inline(always)]
    fn try_write(&mut self, client: &mut Client, item: &I) -> Result<bool> {
        let StreamSender { channel, encoder, scratch, .. } = &mut self.sender;
        let is_streaming = client.session.table.state(CallId(channel.id)) == CallState::Streaming;
        let Some(conn) =
            client.driver.conn.as_mut().filter(|_| is_streaming && !client.session.has_output())
        else {
            return Ok(false);
        };
        let item = encoder.encode(item, scratch)?;
        let cost = FIELD_PREFIX_LEN + item.len();
        if cost > self.credit {
            self.credit += channel.take_credit()?;
        }
        if cost <= self.credit
            && let Ok(mut slot) = conn.try_reserve(HEADER_LEN + cost)
        {
            let (header, field) = slot.split_at_mut(HEADER_LEN);
            header.copy_from_slice(&Header::new(Kind::Items, channel.id).encode());
            let (prefix, bytes) = field.split_at_mut(FIELD_PREFIX_LEN);
            prefix.copy_from_slice(&(item.len() as u32).to_le_bytes());
            bytes.copy_from_slice(item);
            if slot.send().is_ok() {
                self.credit -= cost;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Has `push` queue items once there is credit. If `mode` blocks, it then waits until the connection has them.
    #[inline(never)]
    fn queue<T>(
        &mut self,
        mode: Mode,
        client: &mut Client,
        mut push: impl FnMut(&Context<'_>, &mut StreamSender<I>) -> Poll<Result<T>>,
    ) -> Result<T> {
        self.put_back_credit();
        let mut may_get_credit = true;
        let pushed = loop {
            match poll_now(|cx| push(cx, &mut self.sender)) {
                Poll::Ready(pushed) => break pushed?,
                Poll::Pending if may_get_credit => {
                    may_get_credit = client.step(mode) || mode == Mode::Blocking
                }
                Poll::Pending => return Err(Error::full()),
            }
        };
        client.send_backlog();
        while mode == Mode::Blocking
            && client.session.multiplexer.has_output_of(&self.sender.channel)
        {
            self.sender.channel.check_open()?;
            client.step(mode);
        }
        Ok(pushed)
    }

    fn put_back_credit(&mut self) {
        self.sender.channel.put_back_credit(std::mem::take(&mut self.credit));
    }

    /// Moves on to the next item. It is pending only if `mode` does not block, and false at the orderly end.
    #[inline(always)]
    fn advance(&mut self, mode: Mode, client: &mut Client) -> Result<Poll<bool>> {
        self.check_client(client)?;
        let mut may_have_more = true;
        loop {
            let advanced = self.receiver.try_advance()?;
            if advanced.is_ready() || !may_have_more {
                // That may have made credit due.
                client.send_backlog();
                return Ok(advanced);
            }
            may_have_more = client.step(mode) || mode == Mode::Blocking;
        }
    }
}

impl Client {
    /// One turn of the event loop, which stores any reply in the table. Returns whether it received a message.
    #[inline(never)]
    fn step(&mut self, mode: Mode) -> bool {
        self.driver.turn(&mut self.session, mode, |_| false, |_, _| ())
    }

    /// Handles the messages that have arrived. The windows of the calls and streams bound their number.
    fn read_arrived(&mut self) {
        while self.step(Mode::NonBlocking) {}
    }
}

impl<I: ?Sized, O> fmt::Debug for ClientStream<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClientStream").field(&self.sender.channel).finish()
    }
}
