//! Shared memory.
//!
//! Each direction has a ring that only its writer can write, a few words in a page that both can
//! write, and a Unix socket. The socket carries the pool's chunks, rings the bell of a sleeper that
//! waits on a descriptor, and tells of the peer's death.
//!
//! Invariant: a direction's socket is only ever shut from writer to reader, so the writer sees a full
//! hang-up exactly when the reader has closed it. By then the reader holds none of its buffers, unless
//! it has said so in `lane::KEEPING`.

mod assemble;
mod driver;
mod exports;
mod imports;
mod lane;
mod peer_buf;
mod recv;
mod release;
mod send;

pub(crate) use assemble::{assemble, lanes};
pub(crate) use lane::WORDS_LEN;
pub(crate) use peer_buf::PeerBuf;
pub(crate) use send::ShmSend;
