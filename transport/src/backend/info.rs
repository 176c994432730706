//! `Info`: the parameters and the path of a connection, as the application sees them.

use std::fmt;
use std::os::fd::AsFd;

use crate::address::{Address, Backend};
use crate::error::Result;
use crate::fabric::{Gid, RoceVersion};
use crate::sys::linux::socket::peer_credentials;
use crate::wire::handshake::{Params, RdmaMode};
use crate::wire::named_features::NamedFeatures;
use crate::wire::offer::PassedOver;
use crate::wire::user_data::Redacted;

/// What the two ends agreed on, and the path that they use.
#[derive(Clone)]
#[non_exhaustive]
pub struct Info {
    /// What carries the messages.
    pub backend: Backend,
    /// This end's address. On shared memory both ends have the listener's.
    pub local_addr: Address,
    /// The other end's address. An RDMA client states its own address, so this proves no identity.
    pub peer_addr: Address,
    /// The user data that the peer sent: a client's request, or a listener's reply. `Debug` shows
    /// only its length.
    pub peer_data: Vec<u8>,
    /// The bytes in each direction's ring.
    pub ring_size: usize,
    /// The longest message that travels in the ring. Longer ones travel in pool buffers.
    pub max_ring_message_size: usize,
    /// The longest message.
    pub max_message_size: usize,
    /// The most bytes of pool buffers that may be in flight at once.
    pub max_in_flight: usize,
    /// The RDMA path, on that back end.
    pub rdma: Option<RdmaInfo>,
    /// Who the peer is, on shared memory.
    pub peer_credentials: Option<Credentials>,
    /// The certificate chain that the peer proved over TLS, in DER, with its own certificate first. It is
    /// empty without TLS, and for a client that showed none. Where `auto://` has gone on from TLS to shared
    /// memory, it is that of the TLS session.
    pub peer_certificates: Vec<Vec<u8>>,
    /// With `auto://`, the better back ends that were not used, best first. A listener has them from its client.
    pub passed_over: Vec<PassedOver>,
    /// The peer's side of the features that both ends offered.
    pub(crate) peer_features: NamedFeatures,
}

/// The process at the other end of a shared-memory connection, as the kernel saw it when it connected or
/// listened. The numbers are those of this process's namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Credentials {
    /// The effective user.
    pub uid: u32,
    /// The effective group.
    pub gid: u32,
    /// The process. `None` if it is not in this PID namespace.
    pub pid: Option<u32>,
}

impl Credentials {
    /// Those of the process at the other end of a Unix socket.
    pub(crate) fn of_peer(socket: impl AsFd) -> Result<Self> {
        let libc::ucred { pid, uid, gid } = peer_credentials(socket)?;
        Ok(Self { uid, gid, pid: u32::try_from(pid).ok().filter(|&pid| pid != 0) })
    }
}

/// The path of an RDMA connection, as the device reports it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaInfo {
    /// How small messages move.
    pub mode: RdmaMode,
    /// The device's name.
    pub device: String,
    /// The port, counted from 1.
    pub port: u8,
    /// The source GID, unless the table changed while connecting.
    pub gid: Option<Gid>,
    /// The RoCE version. `None` on InfiniBand.
    pub roce_version: Option<RoceVersion>,
    /// The completion vector whose interrupt wakes this end.
    pub completion_vector: u32,
    /// The path MTU in bytes.
    pub mtu: u32,
    /// The traffic class of outgoing packets.
    pub traffic_class: u8,
    /// The most bytes that are sent inline.
    pub max_inline: usize,
}

impl Info {
    /// The value that the peer gave for a feature, if both ends offered it. See
    /// [`Config::offer_feature`](crate::Config::offer_feature).
    pub fn peer_feature(&self, name: &str) -> Option<&[u8]> {
        self.peer_features.value(name)
    }

    pub(crate) fn new(local: Address, peer: Address, params: Params, peer_data: &[u8]) -> Self {
        let max_frame_payload = match params.mode {
            RdmaMode::WriteRing => params.ring_size / 4,
            RdmaMode::SendReceive => params.buffer_size - ringway_ring::HEADER_LEN,
        };
        Self {
            backend: local.backend(),
            local_addr: local,
            peer_addr: peer,
            peer_data: peer_data.to_vec(),
            ring_size: params.ring_size,
            max_ring_message_size: max_frame_payload.min(params.max_message),
            max_message_size: params.max_message,
            max_in_flight: params.max_in_flight,
            rdma: None,
            peer_credentials: None,
            peer_certificates: Vec::new(),
            passed_over: Vec::new(),
            peer_features: NamedFeatures::default(),
        }
    }
}

impl fmt::Debug for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Info")
            .field("backend", &self.backend)
            .field("local_addr", &self.local_addr)
            .field("peer_addr", &self.peer_addr)
            .field("peer_data", &Redacted(&self.peer_data))
            .field("ring_size", &self.ring_size)
            .field("max_ring_message_size", &self.max_ring_message_size)
            .field("max_message_size", &self.max_message_size)
            .field("max_in_flight", &self.max_in_flight)
            .field("rdma", &self.rdma)
            .field("peer_credentials", &self.peer_credentials)
            .field("peer_certificates", &self.peer_certificates.len())
            .field("passed_over", &self.passed_over)
            .field("peer_features", &self.peer_features)
            .finish()
    }
}
