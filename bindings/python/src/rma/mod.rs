//! One-sided access.

mod endpoint;
mod layout;
mod region;

pub(crate) use endpoint::{Endpoint, Grant, Remote, Transfer};
pub(crate) use layout::Layout;
pub(crate) use region::{Guard, Region};
