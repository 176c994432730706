//! Serving calls. `session` holds the server's protocol, which the async server shares.

pub(crate) mod admission;
mod answer;
pub(crate) mod async_handler;
pub(crate) mod call;
pub(crate) mod caller;
pub(crate) mod load;
mod local_tasks;
mod options;
mod reactor;
mod reactor_conn;
pub(crate) mod reply;
mod router;
pub(crate) mod routes;
pub(crate) mod scheduler;
pub(crate) mod session;
pub(crate) mod slow_methods;
pub(crate) mod state;
mod stats;
mod wait_queue;

pub use admission::Peer;
pub use answer::{Answer, Responder};
pub use call::{Call, CallRef};
pub use options::ServerOptions;
pub use reactor::Server;
pub use router::Router;
pub use stats::{Monitor, ServerStats};
