//! Calls when something goes wrong in the process itself, or in the server's.

mod clocks;
mod failed_sends;
mod fork;
mod killed_server;
mod locked_memory;
mod receiving;
mod shortages;
