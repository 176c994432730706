//! Runs scenarios against a build of this same program on another version of Ringway.
//!
//! `ringway-release-peer OTHER ADDRESS [MODE]` starts the program `OTHER` as its child, and both go
//! through every scenario in step: once with the parent listening, and once with the child. The
//! two have different roles in a scenario, so the caller runs each build as the parent.
//!
//! This uses only the API of the oldest release, and expects only what that release does.
//! The exception is the code under the `cfg`s of `build.rs`.

mod endings;
mod messages;
mod one_sided;
mod payload;
mod rpc;
mod rpc_streams;
mod setup;
mod side;
mod steps;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use ringway::RdmaMode;

use crate::side::Side;

/// In the child, whether it listens: `true` or `false`.
const CHILD_LISTENS: &str = "RINGWAY_RELEASE_PEER_LISTENS";

type Scenario = (&'static str, fn(&mut Side));

const SCENARIOS: &[Scenario] = &[
    ("handshake", setup::handshake),
    ("reject", setup::reject),
    ("rendezvous", setup::rendezvous),
    ("newer settings", steps::newer_settings),
    ("small messages", messages::small),
    ("round trips", messages::round_trips),
    ("urgent messages", messages::urgent),
    ("large messages", messages::large),
    ("owned messages", messages::owned),
    ("fan-out", messages::fan_out),
    ("trim", messages::trim),
    ("finish", endings::finish),
    ("close and drop", endings::close_and_drop),
    ("abort", endings::abort),
    ("dropped receiver", endings::dropped_receiver),
    ("one-sided access refused", one_sided::refused),
    ("RPC", rpc::blocking),
    ("RPC on tokio", rpc::on_tokio),
    ("newer RPC", rpc_streams::newer_calls),
    // Last, since it ends the child.
    ("kill", endings::kill),
];

fn run_scenarios(mut side: Side) {
    for &(name, scenario) in SCENARIOS {
        let listener = if side.is_parent() == side.is_listener { "parent" } else { "child" };
        // The thread's name is in the message of a panic.
        let name = format!("{name}, with the {listener} listening");
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(name);
            thread.spawn_scoped(scope, || scenario(&mut side)).unwrap();
        });
    }
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (other, address, mode) = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        &[other, address] | &[other, address, "write-ring"] => {
            (other, address, RdmaMode::WriteRing)
        }
        &[other, address, "send-receive"] => (other, address, RdmaMode::SendReceive),
        _ => panic!("usage: ringway-release-peer OTHER ADDRESS [write-ring|send-receive]"),
    };
    if let Ok(is_listener) = std::env::var(CHILD_LISTENS) {
        let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
        return run_scenarios(Side::new(
            address,
            mode,
            is_listener.parse().unwrap(),
            socket.into(),
            None,
        ));
    }
    for child_listens in [false, true] {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = Command::new(other)
            .args(&args)
            .env(CHILD_LISTENS, child_listens.to_string())
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .unwrap();
        run_scenarios(Side::new(address, mode, !child_listens, ours, Some(child)));
    }
}
