//! Everything at once: two processes under low limits talk over several connections, with random
//! settings, send paths, receive styles and endings. Meanwhile their file descriptors, address space and
//! locked memory run out and come back, and they are stopped and killed.
//!
//! The test's own process only supervises. A round's whole plan follows from its seed, so the
//! workers need only that. They check every byte, and report how each of their ends finished; the
//! supervisor holds those reports to the contract.

mod blocking;
mod end;
mod plan;
mod polled;
mod reactor;
mod report;
mod shortage;
mod supervisor;
mod tasks;
mod worker;
