//! The RDMA hardware of this machine: devices, ports, GIDs, their changes, and the problems that
//! prevent their use.
//!
//! Connections need none of this, since the device, port and GID follow from the address. This
//! module is for tools, health checks and placement. Every value is a snapshot that keeps nothing
//! open; [`Events`] says when to take a new one.
//!
//! ```
//! let survey = ringway::fabric::survey();
//! for device in survey.devices() {
//!     for port in device.ports() {
//!         println!("{} port {}: {}", device.name(), port.number(), port.state());
//!         for gid in port.gids() {
//!             println!("  {} ({})", gid.address(), gid.network());
//!         }
//!     }
//! }
//! for problem in survey.problems() {
//!     println!("{}: {}", problem.cause(), problem.remedy());
//! }
//! ```
#![deny(unsafe_code)]

mod claim;
mod device;
mod event;
mod events;
mod gid;
mod port;
mod problem;
mod route;
mod survey;
mod system;
mod vectors;

pub use claim::IsSmGuard;
pub use device::{Device, Limits};
pub use event::{Event, EventKind};
pub use events::Events;
pub use gid::{Gid, Network, RoceVersion};
pub use port::{LinkLayer, Port, PortCapabilities, PortState, SubnetManager};
pub use problem::{Problem, ProblemKind};
pub use route::Route;
pub use survey::{Survey, devices, survey};
pub use vectors::CompletionVector;

pub(crate) use gid::gid_at;
pub(crate) use route::explain_no_device;
pub(crate) use vectors::vector_for_core;
