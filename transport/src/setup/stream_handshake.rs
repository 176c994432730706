//! Handshake messages and records on a stream socket, for shared memory and TCP alike.
//!
//! Invariant: nothing here blocks, or reads a byte beyond the handshake.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::connect_context::{Backoff, ConnectContext};
use super::handshake_socket::{HandshakeSocket, too_many_fds};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::socket;
use crate::sys::linux::unix::PeerFd;
use crate::wire::features::Features;
use crate::wire::handshake::{Handshake, HandshakeKind};
use crate::wire::named_features::{NamedFeatures, check_answer};
use crate::wire::records::Records;

/// Reads one handshake message or block of records at a time, and collects the file descriptors that
/// come with them. Each `read_` method returns `None` until its item is complete.
pub(super) struct HandshakeReader {
    bytes: Vec<u8>,
    fds: Vec<PeerFd>,
    max_fds: usize,
}

impl HandshakeReader {
    pub(super) fn new(max_fds: usize) -> Self {
        Self { bytes: Vec::new(), fds: Vec::new(), max_fds }
    }

    pub(super) fn read_handshake(
        &mut self,
        from: &impl HandshakeSocket,
    ) -> Result<Option<Handshake>> {
        self.read(from, Handshake::expected_len)?.map(|bytes| Handshake::decode(&bytes)).transpose()
    }

    pub(super) fn read_records(&mut self, from: &impl HandshakeSocket) -> Result<Option<Records>> {
        self.read(from, Records::expected_len)?.map(|bytes| Records::decode(&bytes)).transpose()
    }

    /// Takes the file descriptors received so far. Any that come later are an error.
    pub(super) fn take_fds(&mut self) -> Vec<PeerFd> {
        self.max_fds = 0;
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

/// What a client receives when the listener accepts it.
pub(super) struct Acceptance {
    pub(super) handshake: Handshake,
    pub(super) features: NamedFeatures,
    pub(super) fds: Vec<PeerFd>,
}

/// The client's side of the handshake: sends `request`, then `features` as records if the listener
/// asks for them, and waits to be accepted.
pub(super) async fn exchange(
    socket: &Arc<impl HandshakeSocket>,
    request: &Handshake,
    features: &NamedFeatures,
    fds: &[BorrowedFd<'_>],
    context: &ConnectContext,
) -> Result<Acceptance> {
    send_to_listener(&**socket, &request.encode(), fds, context).await?;
    let mut reader = HandshakeReader::new(socket::MAX_FDS);
    let mut answer = wait_for(socket, context, || reader.read_handshake(&**socket)).await?;
    let sends_records = answer.kind == HandshakeKind::Continue
        && request.params.features.contains(Features::RECORDS);
    if sends_records {
        send_to_listener(
            &**socket,
            &Records::with_features(features.clone()).encode(),
            &[],
            context,
        )
        .await?;
        answer = wait_for(socket, context, || reader.read_handshake(&**socket)).await?;
    }
    let handshake = answer.into_acceptance(request.params)?;
    if handshake.params.features.contains(Features::RECORDS) != sends_records {
        return Err(Error::protocol("an answer that does not match the request"));
    }
    let fds = reader.take_fds();
    let mut listener_records = Records::default();
    if sends_records {
        listener_records = wait_for(socket, context, || reader.read_records(&**socket)).await?;
    }
    check_answer(features, &listener_records.features)?;
    Ok(Acceptance { handshake, features: listener_records.features, fds })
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
            _ => break,
        }
    }
    context.set_timeout_text(
        "while waiting for an answer: the listener is not calling accept, or is not Ringway",
    );
    Ok(())
}

/// Calls `read` whenever the socket is readable, until it returns something.
async fn wait_for<T>(
    socket: &Arc<impl HandshakeSocket>,
    context: &ConnectContext,
    mut read: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    loop {
        match read()? {
            Some(item) => return Ok(item),
            None => context.wait_for_fd(socket.clone(), socket.interest()).await,
        }
    }
}

/// Sends a handshake message or records. A new socket's buffer always has room for them.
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

/// The bytes that accept a client: the handshake message, and our records if the client sent its own.
pub(super) fn encode_acceptance(answer: &Handshake, features: NamedFeatures) -> Vec<u8> {
    let mut bytes = answer.encode();
    if answer.params.features.contains(Features::RECORDS) {
        bytes.extend(Records::with_features(features).encode());
    }
    bytes
}

pub(super) fn peer_hung_up() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer hung up during the handshake")
}

/// Sends a negative answer, if the client is still there.
pub(super) fn reject(client: &impl HandshakeSocket, answer: &Handshake) {
    // If either fails, closing the socket tells the client.
    let _ = send(client, &answer.encode(), &[]);
    client.finish();
}
