//! The scenarios of the `ringway` crate. Each function with `#[scenario]` runs on every back end, and
//! its name says what holds. Counts are scaled down unless `RINGWAY_TEST_FULL=1`.

mod card_model;
mod conformance;
mod deploy;
mod faults;
mod interrupts;
mod loops;
mod mixed;
mod monitor;
mod one_sided;
mod rogue;
mod tls;
