//! The two streams of a call, for both clients and both servers.
//!
//! The application's handles and the connection's session meet in a [`Channel`]. The session always reads what
//! arrives, and credit bounds how much that can be, so a stream that nobody reads holds up nothing else.

mod channel;
mod gather;
mod inbound;
mod multiplexer;
mod outbound;
mod receiver;
mod sender;
mod wait;

pub(crate) use channel::{Channel, Role};
pub(crate) use gather::Gatherer;
#[cfg(fuzzing)]
pub(crate) use inbound::Inbound;
pub(crate) use multiplexer::{Multiplexer, MultiplexerEvent};
pub use receiver::StreamReceiver;
pub use sender::StreamSender;
pub(crate) use wait::poll_now;

/// What an attachment costs in credit besides its bytes: about the memory that it takes to keep one.
const ATTACHMENT_COST: usize = 256;

/// Small items are gathered up to this many bytes. They then cost little each, and the peer can start early.
const CHUNK_LEN: usize = 16 << 10;

/// Items that lie together, each after its length. The attachment belongs to the first.
pub(crate) struct Chunk<A> {
    pub(crate) bytes: Vec<u8>,
    attachment: Option<A>,
}

/// The credit that `len` bytes of items take, their lengths included, with `attachment`.
#[inline]
fn cost(len: usize, attachment: Option<&[u8]>) -> i64 {
    (len + attachment.map_or(0, |attachment| ATTACHMENT_COST + attachment.len())) as i64
}
