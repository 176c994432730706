//! Handshake messages and their blocks on a stream socket, for shared memory and TCP alike.
//!
//! Invariant: nothing here blocks, or reads a byte beyond the handshake.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::client_session::{Greeter, StepAnswer};
use super::connect_context::{Backoff, ConnectContext};
use super::handshake_socket::{HandshakeSocket, too_many_fds};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::socket;
use crate::sys::linux::unix::PeerFd;
use crate::wire::block;
use crate::wire::handshake::{Handshake, HandshakeKind};

/// A handshake message, with the block that follows it.
pub(super) enum Received {
    /// The payload of a step's block.
    Step(Vec<u8>),
    /// Any other message, with all of its user data.
    Message(Handshake),
}

/// Reads one message at a time, and collects the file descriptors that come with it.
pub(super) struct HandshakeReader {
    bytes: Vec<u8>,
    /// The message whose block is being read.
    head: Option<Handshake>,
    fds: Vec<PeerFd>,
    max_fds: usize,
}

impl HandshakeReader {
    pub(super) fn new(max_fds: usize) -> Self {
        Self { bytes: Vec::new(), head: None, fds: Vec::new(), max_fds }
    }

    /// Returns `None` until the message is complete.
    pub(super) fn receive(&mut self, from: &impl HandshakeSocket) -> Result<Option<Received>> {
        if self.head.is_none() {
            let Some(bytes) = self.read(from, Handshake::expected_len)? else { return Ok(None) };
            let head = Handshake::decode(&bytes)?;
            if head.kind != HandshakeKind::Step && !head.is_long() {
                return Ok(Some(Received::Message(head)));
            }
            self.head = Some(head);
        }
        let Some(bytes) = self.read(from, block::expected_len)? else { return Ok(None) };
        let payload = block::payload(&bytes)?.expect("read in full");
        let mut head = self.head.take().expect("set above");
        if head.kind == HandshakeKind::Step {
            return Ok(Some(Received::Step(payload.to_vec())));
        }
        head.set_long_data(payload);
        Ok(Some(Received::Message(head)))
    }

    /// Takes the file descriptors received so far.
    pub(super) fn take_fds(&mut self) -> Vec<PeerFd> {
        std::mem::take(&mut self.fds)
    }

    /// `expected_len` tells from the bytes read so far how many there must be at least.
    fn read(
        &mut self,
        from: &impl HandshakeSocket,
        expected_len: fn(&[u8]) -> Result<usize>,
    ) -> Result<Option<Vec<u8>>> {
        loop {
            let have = self.bytes.len();
            let len = expected_len(&self.bytes)?;
            if have == len {
                return Ok(Some(std::mem::take(&mut self.bytes)));
            }
            self.bytes.resize(len, 0);
            let got = from.read(&mut self.bytes[have..], &mut self.fds);
            self.bytes.truncate(have + got.clone().ok().flatten().unwrap_or(0));
            if self.fds.len() > self.max_fds {
                return Err(too_many_fds());
            }
            match got? {
                Some(0) => {
                    let text = "the peer hung up during the handshake; it may not be Ringway";
                    return Err(Error::new(ErrorKind::Refused, text));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }
}

/// A client's step: sends a block with `payload`, and waits for the listener's.
pub(super) async fn step(
    socket: &Arc<impl HandshakeSocket>,
    payload: &[u8],
    context: &ConnectContext,
) -> Result<StepAnswer> {
    send_to_listener(&**socket, &encode_step(payload), &[], context).await?;
    context.set_timeout_text(
        "while waiting for an answer: the listener's process is stopped, has too many clients waiting to be \
         accepted, or is not Ringway",
    );
    Ok(
        match wait_for_message(socket, &mut HandshakeReader::new(socket::MAX_FDS), context).await? {
            Received::Step(payload) => StepAnswer::Block(payload),
            Received::Message(answer) => StepAnswer::Ended(answer),
        },
    )
}

/// Sends a client's request, and waits to be accepted. Returns the acceptance, and the file descriptors that
/// came with it.
pub(super) async fn request(
    socket: &Arc<impl HandshakeSocket>,
    request: &Handshake,
    fds: &[BorrowedFd<'_>],
    greeter: &Greeter<'_>,
    context: &ConnectContext,
) -> Result<(Handshake, Vec<PeerFd>)> {
    send_to_listener(&**socket, &greeter.sign(request).encode(), fds, context).await?;
    context.set_timeout_text(
        "while waiting for an answer: the listener is not calling accept, or is not Ringway",
    );
    let mut reader = HandshakeReader::new(socket::MAX_FDS);
    match wait_for_message(socket, &mut reader, context).await? {
        Received::Message(answer) => {
            Ok((greeter.check_answer(request, answer)?, reader.take_fds()))
        }
        Received::Step(_) => Err(Error::protocol("an answer that does not match the request")),
    }
}

async fn send_to_listener(
    socket: &impl HandshakeSocket,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
    context: &ConnectContext,
) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        match send(socket, bytes, fds) {
            Err(error) if is_too_many_passed_fds(&error) => {
                context.set_timeout_text(format!(
                    "while this user's passed descriptors lay unread; {error}"
                ));
                backoff.wait(context).await;
            }
            // Also if the listener has hung up: it may have sent a refusal, which is read next.
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            _ => return Ok(()),
        }
    }
}

async fn wait_for_message(
    socket: &Arc<impl HandshakeSocket>,
    reader: &mut HandshakeReader,
    context: &ConnectContext,
) -> Result<Received> {
    loop {
        match reader.receive(&**socket)? {
            Some(received) => {
                context.record_progress();
                return Ok(received);
            }
            None => context.wait_for_fd(socket.clone(), socket.interest()).await,
        }
    }
}

/// Sends a handshake message and its block. The socket's buffer has room, if the peer has read the last one.
pub(super) fn send(to: &impl HandshakeSocket, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
    match to.write(bytes, fds) {
        Ok(sent) if sent == bytes.len() => Ok(()),
        Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Err(peer_hung_up()),
        Err(cause) => Err(Error::os("send the greeting", cause)),
    }
}

/// Whether a send failed only because too many of the file descriptors that this user has passed
/// are still unread.
pub(super) fn is_too_many_passed_fds(error: &Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}

pub(super) fn encode_step(payload: &[u8]) -> Vec<u8> {
    [Handshake::without_params(HandshakeKind::Step, &[]).encode(), block::encode(payload)].concat()
}

/// The bytes of a listener's final answer. Long user data follows it in a block.
pub(super) fn encode_answer(mut answer: Handshake) -> Vec<u8> {
    let block = answer.take_long_data().map(|data| block::encode(&data));
    [answer.encode(), block.unwrap_or_default()].concat()
}

pub(super) fn peer_hung_up() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer hung up during the handshake")
}

/// Sends a negative answer, if the client is still there.
pub(super) fn reject(client: &impl HandshakeSocket, answer: &Handshake) {
    // If either fails, closing the socket tells the client.
    let _ = send(client, &encode_answer(answer.clone()), &[]);
    client.finish();
}
