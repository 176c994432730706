//! The client's side of a shared-memory handshake.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::common::{check_user, expect_fds, make_ring, map_ring, new_socket, socket_address};
use crate::address::{Address, Backend};
use crate::backend::shm::{WORDS_LEN, assemble, lanes};
use crate::backend::{ConnParts, Credentials, Info};
use crate::config::Config;
use crate::error::{Error, ErrorContext, Result};
use crate::setup::client_session::{Greeter, Link, StepAnswer};
use crate::setup::connect_context::{Backoff, ConnectContext};
use crate::setup::stream_handshake;
use crate::sys::linux::mapping::{Mapping, Writers};
use crate::sys::linux::poll::{READABLE, is_ready};
use crate::sys::linux::unix::UnixSocket;
use crate::wire::handshake::RdmaMode;

/// How long `wait_for_user_change` waits. The listener's background thread reacts at once, unless its
/// process is stopped or has many clients waiting.
const USER_CHANGE_WAIT: Duration = Duration::from_secs(1);
const ROOT_UID: u32 = 0;

/// A client's way to a listener.
pub(in crate::setup) struct ShmLink<'a> {
    address: &'a Address,
    config: &'a Config,
    context: &'a ConnectContext,
    socket: Arc<UnixSocket>,
    /// The listener has closed `socket` after a step.
    has_ended: bool,
}

impl<'a> ShmLink<'a> {
    pub(in crate::setup) async fn dial(
        address: &'a Address,
        config: &'a Config,
        context: &'a ConnectContext,
    ) -> Result<Self> {
        if address.after_scheme().is_empty() {
            return Err(Error::invalid(
                "a bare shm:// is for listeners; connect to the name that the listener got",
            ));
        }
        let mut socket = connect_socket(address, context).await?;
        if check_user(address, &socket).is_err() && Credentials::of_peer(&socket)?.uid == ROOT_UID {
            wait_for_user_change(&socket, context).await?;
            socket = connect_socket(address, context).await?;
        }
        check_user(address, &socket)?;
        Ok(Self { address, config, context, socket: Arc::new(socket), has_ended: false })
    }
}

impl Link for ShmLink<'_> {
    async fn step(&mut self, payload: &[u8]) -> Result<StepAnswer> {
        let answer = stream_handshake::step(&self.socket, payload, self.context).await?;
        self.has_ended = matches!(answer, StepAnswer::Ended(_));
        Ok(answer)
    }

    async fn request(&mut self, greeter: &Greeter<'_>) -> Result<ConnParts> {
        let Self { address, config, context, .. } = *self;
        if self.has_ended {
            *self = Self::dial(address, config, context).await?;
        }
        let request = greeter.request(Backend::Shm, RdmaMode::WriteRing);
        let (our_ring, ring_file) = make_ring(request.params, config)?;
        let (answer, fds) = stream_handshake::request(
            &self.socket,
            &request,
            &[ring_file.as_fd()],
            greeter,
            context,
        )
        .await?;

        let [ring, words, return_socket] = expect_fds(fds, &answer)?;
        let their_ring = map_ring(&ring, answer.params)?;
        let words = Mapping::of_peer(words.as_fd(), 2 * WORDS_LEN..=2 * WORDS_LEN, Writers::Both)?;
        let [outgoing, incoming] =
            lanes(words, [self.socket.clone(), Arc::new(return_socket.into_socket()?)]);
        let mut info = Info::new(address.clone(), address.clone(), answer.params, &answer.data);
        info.peer_credentials = Some(Credentials::of_peer(&self.socket)?);
        assemble(info, answer.params, config, (outgoing, our_ring), (incoming, their_ring))
    }
}

async fn connect_socket(address: &Address, context: &ConnectContext) -> Result<UnixSocket> {
    let socket = new_socket()?;
    let to = socket_address(address)?;
    context.set_timeout_text("while the listener's queue was full");
    let mut backoff = Backoff::default();
    loop {
        match net::connect(&socket, &to) {
            Ok(()) => return Ok(socket),
            Err(Errno::AGAIN) => backoff.wait(context).await,
            Err(Errno::NOENT) => return Err(Error::os("connect", Errno::CONNREFUSED)),
            Err(cause) => return Err(Error::os("connect", cause)),
        }
    }
}

/// A listener that was bound as root and has changed its user since shows the new user only after it
/// has taken a client from the kernel's queue. So this shuts `socket` down without sending a request,
/// and waits until the listener has noticed.
async fn wait_for_user_change(socket: &UnixSocket, context: &ConnectContext) -> Result<()> {
    net::shutdown(socket, Shutdown::Write).cannot("hang up")?;
    context.set_timeout_text(
        "while the listener was root and this end was not; shm://name is for one user",
    );
    let deadline = Instant::now() + USER_CHANGE_WAIT;
    let mut backoff = Backoff::default();
    while !is_ready(socket, READABLE) && Instant::now() < deadline {
        backoff.wait(context).await;
    }
    Ok(())
}
