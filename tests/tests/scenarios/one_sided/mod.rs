//! One-sided access: its five rules, on every back end.

mod cards;
mod endings;
mod faults;
mod limits;
mod loops;
mod mistakes;
mod notices;
mod regions;
pub(crate) mod support;
mod transfers;
