//! Prints the public items in one file of rustdoc's JSON, sorted, one to a line.

use std::process::ExitCode;

/// Auto traits that stable code cannot name, and that come and go with the toolchain.
const UNSTABLE: [&str; 3] = ["::Freeze for", "::UnsafeUnpin for", "::StructuralPartialEq for"];
/// What `scripts/test` takes for "cannot run here".
const CANNOT_RUN: u8 = 77;

fn main() -> ExitCode {
    let path = std::env::args_os().nth(1).expect("the path of rustdoc's JSON");
    // Send, Sync and Unpin stay in: losing one breaks users as surely as losing a method.
    match public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build() {
        Ok(api) => {
            let lines = api.items().map(ToString::to_string);
            for line in lines.filter(|line| !UNSTABLE.iter().any(|name| line.contains(name))) {
                println!("{line}");
            }
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("the public-api crate cannot read this toolchain's rustdoc JSON: {error}");
            ExitCode::from(CANNOT_RUN)
        }
    }
}
