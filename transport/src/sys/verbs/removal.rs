//! Letting the removal of a device finish. It blocks for as long as librdmacm has the device's context open.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::ptr::null_mut;

use super::device::{DeviceContext, DeviceList, api};
use crate::sys::linux::process::PerProcess;
use crate::sys::lock;

/// The devices on which librdmacm may have a context open with no id of ours, by `DeviceContext::identity`.
static OPENED: PerProcess<HashMap<usize, SysfsEntry>> = PerProcess::new();

/// A device's directory in `/sys/class/infiniband_verbs`, which goes when its removal begins.
#[derive(Clone)]
struct SysfsEntry {
    path: String,
    /// `None` if the directory cannot be seen.
    inode: Option<u64>,
}

impl SysfsEntry {
    fn at(path: String) -> Self {
        Self { inode: std::fs::metadata(&path).ok().map(|metadata| metadata.ino()), path }
    }

    fn is_still_there(&self) -> bool {
        self.inode.is_some() && Self::at(self.path.clone()).inode == self.inode
    }
}

pub(super) fn record_opened(device: &DeviceContext) {
    lock(OPENED.get())
        .entry(device.identity())
        .or_insert_with(|| SysfsEntry::at(device.sysfs_path()));
}

/// Whether `release_removed_devices` may have anything to do. This takes no file descriptor. If those run
/// short while libibverbs lists the devices, it leaves some out, and they then look removed.
pub(crate) fn may_have_removed_devices() -> bool {
    let opened = lock(OPENED.get()).clone();
    !opened.values().all(SysfsEntry::is_still_there)
}

/// Makes librdmacm close the context of each device that has been removed and has no id left.
///
/// `rdma_get_devices` has that effect, and is called only after a removal: it also opens every device,
/// and librdmacm never again uses a device that failed to open, even for lack of a file descriptor.
pub(crate) fn release_removed_devices() {
    // Read before the device list, so that a device that is added in between does not look removed.
    let opened: HashSet<_> = lock(OPENED.get()).keys().copied().collect();
    let Ok(api) = api() else { return };
    let Ok(list) = DeviceList::new() else { return };
    let listed: HashMap<_, _> = list
        .iter()
        .map(|device| (device.identity(), SysfsEntry::at(device.sysfs_path())))
        .collect();
    // librdmacm cannot close the last device.
    if listed.is_empty() || opened.iter().all(|device| listed.contains_key(device)) {
        return;
    }
    let mut known = lock(OPENED.get());
    known.retain(|device, _| !opened.contains(device));
    known.extend(listed);
    drop(known);
    // SAFETY: the list is freed at once, and nothing is taken from it.
    unsafe {
        let list = (api.rdma_get_devices)(null_mut());
        if !list.is_null() {
            (api.rdma_free_devices)(list);
        }
    }
}
