//! Reads /sys, /dev and /proc under one root, which tests replace with a fake tree.
//!
//! Containers hide parts of these trees, so a file that cannot be read is treated as absent.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// The root of the file system. All paths are relative to it.
#[derive(Debug)]
pub(super) struct System {
    root: PathBuf,
}

impl System {
    pub(super) fn real() -> Self {
        Self { root: "/".into() }
    }

    pub(super) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub(super) fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.path(path).exists()
    }

    /// A file's text, trimmed.
    pub(super) fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.path(path)).ok()?).trim().to_owned())
    }

    pub(super) fn parse<T: FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.read(path)?.parse().ok()
    }

    /// The names in a directory, sorted.
    pub(super) fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.path(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The names in a directory that are numbers, in ascending order.
    pub(super) fn numbers<T: FromStr + Ord>(&self, path: impl AsRef<Path>) -> Vec<T> {
        let mut numbers: Vec<T> = self.list(path).iter().filter_map(|n| n.parse().ok()).collect();
        numbers.sort();
        numbers
    }

    /// A file in a port's sysfs directory.
    pub(super) fn port_file(&self, device: &str, port: u8, file: &str) -> Option<String> {
        self.read(format!("{DEVICES}/{device}/ports/{port}/{file}"))
    }
}

/// The sysfs directory of the kernel's RDMA devices, including RoCE devices.
pub(super) const DEVICES: &str = "sys/class/infiniband";

#[cfg(test)]
pub(super) mod fake {
    use super::*;

    /// A tree in a temporary directory, removed on drop.
    pub(in crate::fabric) struct FakeSystem(System);

    impl FakeSystem {
        pub(in crate::fabric) fn new() -> Self {
            let name = format!("ringway-tree-{}-{:x}", std::process::id(), fastrand::u64(..));
            let root = std::env::temp_dir().join(name);
            fs::create_dir(&root).unwrap();
            Self(System { root })
        }

        pub(in crate::fabric) fn write(&self, path: impl AsRef<Path>, text: impl ToString) {
            let path = self.path(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.to_string() + "\n").unwrap();
        }
    }

    impl std::ops::Deref for FakeSystem {
        type Target = System;

        fn deref(&self) -> &System {
            &self.0
        }
    }

    impl Drop for FakeSystem {
        fn drop(&mut self) {
            let _ = fs::remove_dir_all(&self.0.root);
        }
    }
}
