//! Shared memory.
//!
//! Each direction has a ring that only its writer can write, a few words in a page that both ends
//! can write, and a Unix socket. The words and the socket make up a `Lane`. The socket carries the
//! files of the pool's chunks, wakes a sleeper that waits on a file descriptor, and reports the
//! peer's death.
//!
//! Invariant: a direction's socket is only ever shut down from writer to reader, so the writer sees
//! a full hang-up exactly when the reader has closed the socket. By then the reader holds none of
//! the writer's buffers, unless the reader has set `lane::KEEPING`.

mod abort_reason;
mod assemble;
mod driver;
mod exports;
mod imports;
mod lane;
mod peer_buf;
mod port;
mod recv;
mod release;
mod send;

pub(crate) use assemble::{assemble, lanes};
pub(crate) use lane::WORDS_LEN;
pub(crate) use peer_buf::PeerBuf;
pub(crate) use port::ShmPort;
pub(crate) use send::ShmSend;
