//! Just enough raw verbs to write short tests, for the model and for real devices alike.
//!
//! Nothing here stops a test from breaking the rules of verbs, or even from passing a stale
//! pointer, since the model is there to notice that. An error is an `errno` value. This module uses
//! the model, and is not a part of it.
#![allow(
    clippy::macro_metavars_in_unsafe,
    reason = "`verb!` and `c!` exist so that tests can make raw calls without an `unsafe` block each"
)]

mod calls;
mod end;
mod id;

pub use calls::*;
pub use end::*;
pub use id::*;
pub use ringway_verbs_sys::*;

pub use crate::{c, verb};
