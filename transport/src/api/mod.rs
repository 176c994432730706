//! The public blocking types. Each call chooses a `Timeout`, and passes on to `conn` or `setup`.

// These two must come first, in this order: `receiver` uses a macro of `sender`, and `connection`
// uses the macros of both.
#[macro_use]
mod sender;
#[macro_use]
mod receiver;

mod batch;
mod connect;
mod connecting;
mod connection;
mod fork;
mod interrupter;
mod listener;
mod message;
mod slot;
pub(crate) mod stream;
mod writer;

pub use batch::Batch;
pub use connecting::Connecting;
pub use connection::Connection;
pub use fork::ForkGuard;
pub use interrupter::Interrupter;
pub use listener::{Listener, Request};
pub use message::{Message, MessageRef, Preview};
pub use receiver::{ReceiveHalf, Receiver};
pub use sender::{SendHalf, Sender};
pub use slot::Slot;
pub use stream::{ByteReader, ByteStream, ByteWriter};
pub use writer::MessageWriter;
