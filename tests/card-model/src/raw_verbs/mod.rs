//! Just enough raw verbs to write short tests, for the model and for real devices alike.
//!
//! Nothing here keeps a test from breaking the rules of verbs, not even by passing a stale pointer:
//! the model is there to notice. An error is an `errno` value. This module is a user of the model, and
//! no part of it.

mod calls;
mod end;
mod id;

pub use calls::*;
pub use end::*;
pub use id::*;
pub use ringway_verbs_sys::*;

pub use crate::{c, verb};
