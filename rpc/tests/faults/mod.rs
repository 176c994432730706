//! Calls when something goes wrong in the process itself. Each file lists its own scenarios.

mod clocks;
mod failed_sends;
mod fork;
mod receiving;
mod shortages;
