//! One-sided access.

// The header has the calls in this order.
pub mod region;

pub mod layout;

pub mod endpoint;

pub mod grant;

pub mod transfer;
