//! `auto://`: one address for every back end.
//!
//! The listener has its main acceptor on TCP, and a *side listener* on each other back end that works. A client
//! dials TCP and asks for an offer for each better back end in turn. An offer says where the side listener is,
//! and has two tokens. The client presents one there and must get the other back. If nothing better works, it
//! makes its request on the TCP socket. The application sees a second request only if accepting the first has failed.

mod connect;
mod listen;

pub(super) use connect::connect;
pub(super) use listen::listen;
