//! Making calls. `table` and `calls` hold the protocol, and the async client shares them.

mod blocking;
pub(crate) mod calls;
mod line;
mod options;
pub(crate) mod table;
mod timed_port;

pub use blocking::{CallBatch, Client};
pub use options::{Backoff, ClientOptions};
pub use table::CallId;
