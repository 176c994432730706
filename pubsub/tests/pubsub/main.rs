//! The scenarios of `ringway-pubsub`. Each function with `#[scenario]` runs on every back end.

mod bad_input;
mod big_samples;
mod closing;
mod delivery;
mod event_loops;
mod faults;
mod joining;
mod several_publishers;
mod slow_subscribers;
mod support;
