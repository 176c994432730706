//! Greetings and records on a stream socket, for shared memory and TCP alike. Nothing here blocks, or
//! reads a byte beyond the handshake.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::connector::Pause;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::linux::poll::READABLE;
use crate::sys::linux::socket::{self, Stream};
use crate::sys::linux::unix::PeerFd;
use crate::wire::features::Features;
use crate::wire::handshake::{Handshake, HandshakeKind};
use crate::wire::named_features::{NamedFeatures, check_answer};
use crate::wire::records::Records;

/// Collects one greeting or block of records at a time, and the descriptors that come with them.
pub(super) struct HandshakeReader {
    bytes: Vec<u8>,
    fds: Vec<PeerFd>,
    max_fds: usize,
}

impl HandshakeReader {
    pub(super) fn new(max_fds: usize) -> Self {
        Self { bytes: Vec::new(), fds: Vec::new(), max_fds }
    }

    pub(super) fn handshake(&mut self, from: &impl Stream) -> Result<Option<Handshake>> {
        self.read(from, Handshake::expected_len)?.map(|bytes| Handshake::decode(&bytes)).transpose()
    }

    pub(super) fn records(&mut self, from: &impl Stream) -> Result<Option<Records>> {
        self.read(from, Records::expected_len)?.map(|bytes| Records::decode(&bytes)).transpose()
    }

    /// The descriptors so far. Any that come later are an error.
    pub(super) fn take_fds(&mut self) -> Vec<PeerFd> {
        self.max_fds = 0;
        std::mem::take(&mut self.fds)
    }

    fn read(
        &mut self,
        from: &impl Stream,
        expected_len: fn(&[u8]) -> Result<usize>,
    ) -> Result<Option<Vec<u8>>> {
        let too_many = || Error::protocol("too many descriptors");
        loop {
            let (have, len) = (self.bytes.len(), expected_len(&self.bytes)?);
            if have == len {
                return Ok(Some(std::mem::take(&mut self.bytes)));
            }
            self.bytes.resize(len, 0);
            let got = from.receive(&mut self.bytes[have..], &mut self.fds);
            self.bytes.truncate(have + got.unwrap_or(0));
            match got {
                _ if self.fds.len() > self.max_fds => return Err(too_many()),
                Ok(0) | Err(Errno::CONNRESET) => {
                    let text = "the peer hung up during the handshake; it may not be Ringway";
                    return Err(Error::new(ErrorKind::Refused, text));
                }
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::PROTO) => return Err(too_many()),
                Err(cause) => return Err(Error::os("read the peer's greeting", cause)),
            }
        }
    }
}

/// A listener's yes.
pub(super) struct Acceptance {
    pub(super) handshake: Handshake,
    pub(super) features: NamedFeatures,
    pub(super) fds: Vec<PeerFd>,
}

/// The client's part: sends `request`, and the records of `features` if asked, and waits for a yes.
pub(super) async fn exchange(
    socket: &Arc<impl Stream>,
    request: &Handshake,
    features: &NamedFeatures,
    fds: &[BorrowedFd<'_>],
    pause: &Pause,
) -> Result<Acceptance> {
    send_to_listener(socket, &request.encode(), fds, pause).await?;
    let mut reader = HandshakeReader::new(socket::MAX_FDS);
    let mut answer = wait_for(socket, pause, || reader.handshake(&**socket)).await?;
    let sends_records = answer.verdict == HandshakeKind::Continue
        && request.params.features.contains(Features::RECORDS);
    if sends_records {
        send_to_listener(socket, &Records::of(features.clone()).encode(), &[], pause).await?;
        answer = wait_for(socket, pause, || reader.handshake(&**socket)).await?;
    }
    let handshake = answer.into_acceptance(request.params)?;
    if handshake.params.features.contains(Features::RECORDS) != sends_records {
        return Err(Error::protocol("an answer that does not match the request"));
    }
    let fds = reader.take_fds();
    let mut theirs = Records::default();
    if sends_records {
        theirs = wait_for(socket, pause, || reader.records(&**socket)).await?;
    }
    check_answer(features, &theirs.features)?;
    Ok(Acceptance { handshake, features: theirs.features, fds })
}

async fn send_to_listener(
    socket: impl AsFd,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
    pause: &Pause,
) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        match send(&socket, bytes, fds) {
            Err(error) if is_too_many_in_flight(&error) => {
                pause.stage(format!("while this user's passed descriptors lay unread; {error}"));
                backoff.wait(pause).await;
            }
            // A listener that has hung up may have said why.
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            _ => break,
        }
    }
    pause.stage(
        "while waiting for an answer: the listener is not calling accept, or is not Ringway",
    );
    Ok(())
}

/// The waits of a client for something that no descriptor tells of. They double, so that a crowd of
/// clients leaves the listener time to serve them.
pub(super) struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(1))
    }
}

impl Backoff {
    /// A hundredth of the default `Config::connect_timeout`.
    const LONGEST: Duration = Duration::from_millis(100);

    pub(super) async fn wait(&mut self, pause: &Pause) {
        pause.sleep(self.0).await;
        self.0 = (2 * self.0).min(Self::LONGEST);
    }
}

async fn wait_for<T>(
    socket: &Arc<impl Stream>,
    pause: &Pause,
    mut read: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    loop {
        match read()? {
            Some(whole) => return Ok(whole),
            None => pause.on(socket.clone(), READABLE).await,
        }
    }
}

/// Sends a greeting or records. A new socket's buffer always has room for them.
pub(super) fn send(to: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
    match socket::send_with(to, &[IoSlice::new(bytes)], fds) {
        Ok(sent) if sent == bytes.len() => Ok(()),
        Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Err(gave_up()),
        Err(cause) => Err(Error::os("send the greeting", cause)),
    }
}

/// Whether a send failed only because too many of this user's passed descriptors are still unread.
pub(super) fn is_too_many_in_flight(error: &Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}

/// A listener's yes as it is sent: the greeting, and the records if the client sent some.
pub(super) fn encode_acceptance(answer: &Handshake, features: NamedFeatures) -> Vec<u8> {
    let mut bytes = answer.encode();
    if answer.params.features.contains(Features::RECORDS) {
        bytes.extend(Records::of(features).encode());
    }
    bytes
}

pub(super) fn gave_up() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer hung up during the handshake")
}

/// Says no, if the client still listens.
pub(super) fn turn_away(client: impl AsFd, answer: &Handshake) {
    // If either fails, closing the socket tells the client.
    let _ = send(&client, &answer.encode(), &[]);
    let _ = net::shutdown(client, Shutdown::Write);
}
