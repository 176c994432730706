//! Listening, accepting and connecting on shared memory. The two ends find each other through a Unix
//! socket, and pass each other sealed memory files over it. No file outlives the listener.
//!
//! The request passes the client's ring. The answer passes the listener's ring, the page of shared
//! words, and the socket for the direction from listener to client.

mod accept;
mod answer;
mod common;
mod connect;
mod listen;

pub(super) use connect::ShmLink;
pub(super) use listen::listen;
