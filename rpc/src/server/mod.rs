//! Serving calls. `session` holds the server's protocol, which the async server shares.

mod answer;
pub(crate) mod call;
pub(crate) mod caller;
mod options;
mod reactor;
pub(crate) mod reply;
mod router;
pub(crate) mod routes;
pub(crate) mod session;

pub use answer::{Answer, Responder};
pub use call::{Call, CallRef};
pub use options::ServerOptions;
pub use reactor::Server;
pub use router::Router;
