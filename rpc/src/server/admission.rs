//! Admitting a client, and telling the application of its connection's end.
//!
//! Invariant: each client that was admitted has one [`Admitted`], whose drop calls the hook for its end.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringway::{Address, Credentials, MAX_REPLY_DATA};

use super::state::ServerState;
use crate::error::{Error, ErrorKind, Result};
use crate::send::QueuedMessage;

/// What `ServerOptions::on_connect` has returned for a connection.
pub(crate) type ConnState = Arc<dyn Any + Send + Sync>;

type ConnectHook = dyn Fn(&Peer) -> Result<ConnState> + Send + Sync;
type DisconnectHook = dyn Fn(&Peer) + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(super) on_connect: Option<Arc<ConnectHook>>,
    pub(super) on_disconnect: Option<Arc<DisconnectHook>>,
}

// These keep `ServerOptions` unwind-safe. That is right, since no method of it calls a hook.
impl UnwindSafe for Hooks {}
impl RefUnwindSafe for Hooks {}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks")
            .field("on_connect", &self.on_connect.is_some())
            .field("on_disconnect", &self.on_disconnect.is_some())
            .finish()
    }
}

/// A client, as [`on_connect`](crate::ServerOptions::on_connect) and
/// [`on_disconnect`](crate::ServerOptions::on_disconnect) see it.
pub struct Peer {
    id: u64,
    address: Address,
    user_data: Vec<u8>,
    credentials: Option<Credentials>,
    certificates: Vec<Vec<u8>>,
    pub(super) state: Option<ConnState>,
}

impl Peer {
    pub(crate) fn new(
        address: &Address,
        user_data: &[u8],
        credentials: Option<Credentials>,
        certificates: &[Vec<u8>],
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            // `Relaxed`, since the id only has to be unique.
            id: NEXT_ID.fetch_add(1, Relaxed),
            address: address.clone(),
            user_data: user_data.into(),
            credentials,
            certificates: certificates.into(),
            state: None,
        }
    }

    /// The [`connection_id`](crate::Call::connection_id) of its calls.
    pub fn connection_id(&self) -> u64 {
        self.id
    }

    /// Its address; see [`Info::peer_addr`](ringway::Info::peer_addr).
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The bytes that it set with [`Config::user_data`](ringway::Config::user_data).
    pub fn user_data(&self) -> &[u8] {
        &self.user_data
    }

    /// Its user, group and process, on shared memory.
    pub fn credentials(&self) -> Option<Credentials> {
        self.credentials
    }

    /// Its certificates, on TLS; see [`Info::peer_certificates`](ringway::Info::peer_certificates).
    pub fn certificates(&self) -> &[Vec<u8>] {
        &self.certificates
    }

    /// What `on_connect` has returned for it, if that is a `T`.
    pub fn state<T: 'static>(&self) -> Option<&T> {
        self.state.as_ref()?.downcast_ref()
    }
}

/// It leaves the user data out, which may be a token.
impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer")
            .field("id", &self.id)
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

pub(crate) struct Admitted {
    pub(super) peer: Peer,
    pub(super) server: Arc<ServerState>,
}

impl Admitted {
    /// Admits `peer`, or returns the reason to reject it with: a failure message that any client can take.
    pub(crate) fn new(server: &Arc<ServerState>, mut peer: Peer) -> Result<Self, Vec<u8>> {
        match decide(server, &peer) {
            Ok(state) => {
                peer.state = state;
                Ok(Self { peer, server: server.clone() })
            }
            Err(error) => {
                tracing::debug!(peer = %peer.address, ?error, "refused a client");
                server.counters.refused_connections.fetch_add(1, Relaxed);
                Err(QueuedMessage::failure(0, &error, MAX_REPLY_DATA).into_bytes())
            }
        }
    }
}

fn decide(server: &ServerState, peer: &Peer) -> Result<Option<ConnState>> {
    if !server.load.takes_connections() {
        return Err(Error::overloaded(
            "the server has a backlog, and takes no new clients for now",
        ));
    }
    let Some(hook) = &server.options.hooks.on_connect else { return Ok(None) };
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "the server's hook panicked"));
    catch_unwind(AssertUnwindSafe(|| hook(peer))).unwrap_or_else(panicked).map(Some)
}

impl Drop for Admitted {
    fn drop(&mut self) {
        if let Some(hook) = &self.server.options.hooks.on_disconnect {
            // The panic hook has reported it, and there is no call to fail.
            let _ = catch_unwind(AssertUnwindSafe(|| hook(&self.peer)));
        }
    }
}
