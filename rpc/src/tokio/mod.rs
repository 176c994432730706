//! An async client and server, as [`tower_service::Service`]s. They need a runtime with I/O and time
//! enabled, and speak the same protocol as the blocking pair. Deadlines, back-off and the grace
//! time run on tokio's clock, so a test can pause and advance them.
//!
//! ```
//! use ringway_rpc::Method;
//! use ringway_rpc::tokio::{Client, Router, Server};
//!
//! const GREET: Method<String, String> = Method::new(1);
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let server = Server::bind("shm://").await?;
//! let address = server.local_addr();
//! let router = Router::new().typed(GREET, async |name| Ok(format!("Hello, {name}")));
//! tokio::spawn(server.serve(router));
//!
//! let client = Client::connect(address).await?;
//! assert_eq!(client.invoke(GREET, &"Ada".into()).await?, "Hello, Ada");
//! # Ok::<(), ringway_rpc::Error>(()) }).unwrap();
//! ```

mod acceptor;
mod call_runner;
mod call_task;
mod call_timer;
mod client;
mod coalescer;
mod conn_driver;
mod connection;
mod driver;
mod first_poll;
mod quick_methods;
mod router;
mod server;
mod shutdown;
mod takeover;
mod task_sink;
mod wait;
mod watchdog;
mod watched_call;

pub use client::{Client, ResponseFuture};
pub use router::{Router, RouterFuture};
pub use server::Server;
