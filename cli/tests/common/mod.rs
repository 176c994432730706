//! Runs the `ringway` command and the system's tools, for the tests of the command.
#![allow(dead_code, reason = "each test binary uses a part")]

pub(crate) mod running;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_ringway");

pub(crate) fn ringway(args: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(args).env_remove("RUST_LOG");
    command
}

/// The command with SIGINT at its default action, as a terminal starts it. Tests that run as a background
/// job ignore SIGINT, and a child would inherit that.
pub(crate) fn interruptible(args: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", BINARY]).args(args).env_remove("RUST_LOG");
    command
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(crate) fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output:?}"))
}

/// The output of a shell script, which must succeed.
pub(crate) fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    text(&output.stdout)
}

/// The first finding in the doctor's report with that level and check.
#[track_caller]
pub(crate) fn finding<'a>(report: &'a Value, level: &str, check: &str) -> &'a Value {
    let mut findings = report["findings"].as_array().unwrap().iter();
    let found = findings.find(|finding| finding["level"] == level && finding["check"] == check);
    found.unwrap_or_else(|| panic!("no finding is {level} {check}: {report:#}"))
}

#[track_caller]
pub(crate) fn assert_contains(value: &Value, words: &str) {
    assert!(value.as_str().is_some_and(|text| text.contains(words)), "no {words:?} in {value}");
}

/// A temporary folder, removed on drop.
pub(crate) struct Folder(PathBuf);

impl Folder {
    pub(crate) fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the number only has to be unique.
        let name =
            format!("ringway-cli-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let path = std::env::temp_dir().join(name);
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
