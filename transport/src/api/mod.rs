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
mod pollable;
mod poller;
pub mod reactor;
mod rendezvous;
mod slot;
mod stream;
#[cfg(feature = "tokio")]
pub mod tokio;
mod writer;

pub use batch::Batch;
pub use connecting::Connecting;
pub use connection::Connection;
pub use fork::ForkGuard;
pub use listener::{Listener, Request};
pub use message::{Message, MessageRef, Preview};
pub use pollable::Pollable;
pub(crate) use poller::Roster;
pub use poller::{Key, Poller, Ready, Waker};
pub use receiver::{ReceiveHalf, Receiver};
pub use sender::{SendHalf, Sender};
pub use slot::Slot;
pub use stream::{ByteReader, ByteStream, ByteWriter};
pub use writer::MessageWriter;
