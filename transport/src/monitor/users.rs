//! Which users the two ends of a query deal with.

use std::fs::read_to_string;

use rustix::process::geteuid;

pub(super) const ROOT: u32 = 0;

/// The kernel's default for the sysctl kernel.overflowuid.
const DEFAULT_OVERFLOW_UID: u32 = 65534;

/// Compares other processes' users with this one's.
pub(super) struct UserCheck {
    /// In a user namespace, the id that all users without a mapping seem to have. It identifies nobody.
    overflow_uid: Option<u32>,
}

impl UserCheck {
    /// This reads files, so that the checks need no file descriptor.
    pub(super) fn new() -> Self {
        let has_unmapped_users = read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]));
        let overflow_uid = || {
            let text = read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
            text.trim().parse().unwrap_or(DEFAULT_OVERFLOW_UID)
        };
        Self { overflow_uid: has_unmapped_users.then(overflow_uid) }
    }

    pub(super) fn is_same_user_or_root(&self, uid: u32) -> bool {
        Some(uid) != self.overflow_uid && (uid == ROOT || uid == geteuid().as_raw())
    }
}
