//! The public types. They hold no logic of their own beyond choosing a patience.

// In this order: the second uses a macro of the first.
#[macro_use]
mod sender;
#[macro_use]
mod receiver;

mod batch;
mod connecting;
mod connection;
mod fork;
mod listener;
mod message;
pub(crate) mod rendezvous;
mod slot;
pub(crate) mod stream;
mod writer;

pub use batch::Batch;
pub use connecting::Connecting;
pub use connection::Connection;
pub use fork::ForkGuard;
pub use listener::{Listener, Request};
pub use message::{Message, MessageRef, Preview};
pub use receiver::{ReceiveHalf, Receiver};
pub use sender::{SendHalf, Sender};
pub use slot::Slot;
pub use stream::{ByteReader, ByteStream, ByteWriter};
pub use writer::MessageWriter;
