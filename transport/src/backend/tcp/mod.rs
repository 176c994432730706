//! TCP: frames as a byte stream, with each large payload straight after its descriptor.
//!
//! A sender must learn that its peer has stopped reading, even if the application on the sender's
//! side never reads as far as the stop frame. The background thread therefore searches the unread
//! input for that frame; see `input` and `scan`.
//!
//! All bytes go through a `Channel`, which is the only place where TLS differs.

mod abort;
mod assemble;
mod burst;
mod channel;
mod driver;
mod frames;
mod input;
mod port;
mod recv;
mod scan;
mod send;
mod socket;
mod stream;
mod tls;
mod write_queue;

pub(crate) use assemble::{assemble, local_addr};
pub(crate) use burst::end_bursts;
pub(crate) use port::TcpPort;
pub(crate) use send::TcpSend;
pub(crate) use stream::TcpStream;
pub(crate) use tls::TlsSettings;
