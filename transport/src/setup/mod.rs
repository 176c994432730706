//! Making connections. On both ends, a back end's handshake gives a `ConnParts`, from which
//! `conn::open` makes the two halves.
//!
//! # How a connection is accepted
//!
//! 1. [`BoundListener::bind`] starts an acceptor task on the background thread: a `SocketAcceptor`
//!    for TCP and shared memory (`socket_acceptor.rs`), or a `CmAcceptor` for RDMA
//!    (`rdma/listen.rs`).
//! 2. The acceptor lets a `ListenerSession` answer the client's steps, which prove the secret and carry what does
//!    not fit in a request. Then it reads the request, and pushes an [`Incoming`] onto the `AcceptQueue`.
//! 3. `Listener::accept` (`api/listener.rs`), on the application's thread, takes the request with
//!    [`BoundListener::next_incoming`].
//! 4. [`Incoming::accept`] agrees on the parameters and the features.
//! 5. The back end's `IncomingBackend::accept` (`tcp.rs`, `shm/accept.rs`, `rdma/accept.rs`) sets up
//!    this end, and sends the answer.
//! 6. `conn::open` turns the `ConnParts` into the halves of a `Connection`.
//!
//! # How a client connects
//!
//! A [`Connector`] resolves the host name, tries the host's addresses (`happy_eyeballs.rs`), and runs a
//! `ClientSession` over the back end's `Link` (`tcp.rs`, `shm/connect.rs`, `rdma/connect.rs`). It has no thread
//! of its own: it advances only when its owner calls [`Connector::step`]. `auto/` chooses among the back ends.
//!
//! [`rendezvous()`] uses a listener and a connector at once, to join two peers that name each other.

mod accept_queue;
mod acceptor;
mod auto;
mod client_session;
mod connect_context;
mod connector;
mod handshake_socket;
mod happy_eyeballs;
mod health;
mod incoming;
mod inherited;
mod listener;
mod listener_session;
mod offers;
mod pending_handshake;
mod rdma;
mod rendezvous;
mod resolve;
mod shm;
mod socket_acceptor;
mod stream_handshake;
mod tcp;

pub(crate) use accept_queue::{AcceptQueue, Interruption};
pub use client_session::PingReply;
pub(crate) use connector::{Connector, ping};
pub(crate) use health::listeners;
pub(crate) use incoming::Incoming;
pub(crate) use listener::BoundListener;
pub(crate) use rendezvous::rendezvous;
