//! Making calls. `session` and `table` hold the client's protocol, which the async client shares.

mod blocking;
pub(crate) mod dialer;
mod driver;
mod options;
pub(crate) mod session;
mod stream;
pub(crate) mod table;
mod timed_sink;
mod wakeup;

pub use blocking::{CallBatch, Client};
pub use options::{Backoff, ClientOptions};
pub use stream::ClientStream;
pub use table::CallId;
pub use wakeup::Wakeup;
