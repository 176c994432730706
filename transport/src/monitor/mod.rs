//! A view into a running process: its listeners, connections and pools.
//!
//! [`snapshot`] describes this process, and always works. To let `ringway stat` and [`query`] see it from
//! outside, call [`start`], or run the program with `RINGWAY_STAT=1`. Only the same user and root get an answer.
//!
//! A snapshot holds addresses and counters, and never a message, user data, a feature's value or a secret.
//!
//! ```
//! use ringway::{Connection, monitor};
//!
//! let (mut client, _server) = Connection::pair("shm://")?;
//! client.send(b"hello")?;
//!
//! let snapshot = monitor::snapshot();
//! let sent: u64 = snapshot.connections.iter().map(|conn| conn.stats.bytes_sent).sum();
//! assert_eq!(sent, 5);
//! # Ok::<(), ringway::Error>(())
//! ```

mod client;
mod collect;
mod format;
mod opt_in;
mod process_status;
mod server;
mod socket_name;
mod text;
mod types;
mod users;

pub use client::{processes, query};
pub use collect::snapshot;
pub use opt_in::start;
pub(crate) use opt_in::start_from_environment;
pub use types::{ConnectionSnapshot, ListenerSnapshot, PoolSnapshot, Snapshot};
