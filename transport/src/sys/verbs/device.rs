//! Lists, opens and queries RDMA devices, and the network interfaces beside them.

use std::ffi::{CStr, c_char};
use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::{mem, ptr, slice};

use ringway_verbs_sys::*;

use crate::error::{Error, ErrorContext, ErrorKind, Result};

/// The `vendor_id` that Soft-RoCE reports.
pub(crate) const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// The `vendor_id` of ConnectX cards.
pub(crate) const MELLANOX_VENDOR: u32 = 0x02c9;
pub(crate) const INTEL_VENDOR: u32 = 0x8086;
pub(crate) const BROADCOM_VENDOR: u32 = 0x14e4;

/// The function table of libibverbs and librdmacm.
pub(crate) fn api() -> Result<&'static Api> {
    ringway_verbs_sys::api().map_err(|missing| Error::new(ErrorKind::Unavailable, missing))
}

/// The text in a C array, which need not be zero-terminated.
pub(crate) fn text(array: &[c_char]) -> String {
    let bytes = bytemuck::cast_slice::<c_char, u8>(array);
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// The result of a verb that returns its `errno`, or -1 with `errno` set.
fn check_status(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The devices that libibverbs has a provider for, at one moment.
pub(crate) struct DeviceList {
    api: &'static Api,
    list: *mut *mut ibv_device,
    count: usize,
}

impl DeviceList {
    pub(crate) fn new() -> Result<Self> {
        let api = api()?;
        let mut count = 0;
        // SAFETY: `count` is valid for a write.
        let list = unsafe { (api.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            let cause = io::Error::last_os_error();
            // These say that the kernel's RDMA modules are not loaded: so there is no device.
            if !matches!(cause.raw_os_error(), Some(libc::ENOSYS | libc::ENOENT | libc::ENODEV)) {
                return Err(Error::os("list the RDMA devices", cause));
            }
        }
        Ok(Self { api, list, count: count.max(0) as usize })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = ListedDevice<'_>> {
        let devices = if self.list.is_null() {
            &[]
        } else {
            // SAFETY: the list has `count` entries, and lives as long as `self`.
            unsafe { slice::from_raw_parts(self.list, self.count) }
        };
        devices.iter().map(move |&device| ListedDevice { list: self, device })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.list.is_null() {
            // SAFETY: freed once. Devices that were opened stay valid without the list.
            unsafe { (self.api.ibv_free_device_list)(self.list) };
        }
    }
}

/// One entry of a [`DeviceList`].
pub(crate) struct ListedDevice<'a> {
    list: &'a DeviceList,
    device: *mut ibv_device,
}

impl ListedDevice<'_> {
    pub(crate) fn name(&self) -> String {
        // SAFETY: the list keeps the device alive.
        text(unsafe { &(*self.device).name })
    }

    /// As [`DeviceContext::sysfs_path`].
    pub(super) fn sysfs_path(&self) -> String {
        // SAFETY: the list keeps the device alive.
        text(unsafe { &(*self.device).dev_path })
    }

    /// Whether `context` is open on this device. A device that was removed and added again under the same
    /// name does not match: `context` keeps the old entry alive, so the new entry has another address.
    pub(crate) fn is(&self, context: &DeviceContext) -> bool {
        self.identity() == context.identity()
    }

    /// As [`DeviceContext::identity`].
    pub(crate) fn identity(&self) -> usize {
        self.device.addr()
    }

    pub(crate) fn open(&self) -> Result<DeviceContext> {
        // SAFETY: the list keeps the device alive.
        let raw = unsafe { (self.list.api.ibv_open_device)(self.device) };
        if raw.is_null() {
            let cause = io::Error::last_os_error();
            return Err(Error::os(format_args!("open the RDMA device {}", self.name()), cause));
        }
        Ok(DeviceContext { raw })
    }
}

/// An open device. It is closed on drop.
#[derive(Debug)]
pub(crate) struct DeviceContext {
    raw: *mut ibv_context,
}

// SAFETY: libibverbs lets any thread call verbs on a context, also at the same time.
unsafe impl Send for DeviceContext {}
// SAFETY: as above.
unsafe impl Sync for DeviceContext {}

impl DeviceContext {
    /// A number that no other device has while this one is open.
    pub(crate) fn identity(&self) -> usize {
        ptr::from_ref(self.device()).addr()
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_context {
        self.raw
    }

    fn device(&self) -> &ibv_device {
        // SAFETY: an open context keeps its device alive, and nothing changes it.
        unsafe { &*(*self.raw).device }
    }

    pub(crate) fn name(&self) -> String {
        text(&self.device().name)
    }

    /// The directory of the device's `uverbsN` node.
    pub(super) fn sysfs_path(&self) -> String {
        text(&self.device().dev_path)
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.device().transport_type == IBV_TRANSPORT_IWARP
    }

    /// Whether the device has InfiniBand's transport, as RoCE devices do too.
    pub(crate) fn has_infiniband_transport(&self) -> bool {
        self.device().transport_type == IBV_TRANSPORT_IB
    }

    /// How many completion vectors the device has. It is at least 1.
    pub(crate) fn completion_vectors(&self) -> u32 {
        // SAFETY: the context is open.
        unsafe { (*self.raw).num_comp_vectors }.max(1) as u32
    }

    pub(crate) fn attributes(&self) -> Result<ibv_device_attr> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the context is open, and `attr` is valid for a write.
        check_status(unsafe { (api()?.ibv_query_device)(self.raw, &mut attr) })
            .map_err(|cause| Error::os(format_args!("query {}", self.name()), cause))?;
        Ok(attr)
    }

    /// Ports count from 1.
    pub(crate) fn port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open, and `attr` is valid for a write.
        check_status(unsafe { (api()?.ibv_query_port)(self.raw, port, &mut attr) }).map_err(
            |cause| Error::os(format_args!("query port {port} of {}", self.name()), cause),
        )?;
        Ok(attr)
    }

    /// One slot of a port's GID table. `None` for a hole, or an entry of another network
    /// namespace. Before rdma-core 32 the library knows only the value, and `type_of` is asked.
    pub(crate) fn gid(
        &self,
        port: u8,
        index: u32,
        type_of: impl FnOnce() -> Option<u32>,
    ) -> Result<Option<ibv_gid_entry>> {
        let api = api()?;
        let mut entry = ibv_gid_entry::default();
        if let Some(query) = api._ibv_query_gid_ex {
            let size = mem::size_of_val(&entry);
            // SAFETY: the context is open, and `entry` is valid for a write of `size` bytes.
            let code = unsafe { query(self.raw, port.into(), index, &mut entry, 0, size) };
            // Kernels differ in how they report a slot that this process may not see.
            if matches!(code, libc::ENODATA | libc::ENOENT | libc::EINVAL | libc::ENODEV) {
                return Ok(None);
            }
            check_status(code).map_err(|cause| {
                Error::os(format_args!("read GID {index} of {} port {port}", self.name()), cause)
            })?;
        } else {
            // SAFETY: the context is open, and the GID is valid for a write.
            let code = unsafe { (api.ibv_query_gid)(self.raw, port, index as i32, &mut entry.gid) };
            let in_use = code == 0 && entry.gid.raw != [0; 16];
            if !in_use {
                return Ok(None);
            }
            let Some(gid_type) = type_of() else { return Ok(None) };
            entry.gid_type = gid_type;
        }
        // An unused InfiniBand slot shows the subnet's prefix and no GUID.
        Ok((entry.gid.raw[8..] != [0; 8] || entry.ndev_ifindex != 0).then_some(entry))
    }

    /// Readable while an asynchronous event waits.
    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw).async_fd) }
    }

    /// Takes and acknowledges one event: its type and, for a port's event, the port. Blocks
    /// unless [`Self::event_fd`] is non-blocking.
    pub(crate) fn next_event(&self) -> Result<Option<(u32, u8)>> {
        let api = api()?;
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and `event` is valid for a write.
        match check_status(unsafe { (api.ibv_get_async_event)(self.raw, &mut event) }) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result.cannot("read a device's events")?,
        }
        // SAFETY: the union was zeroed, and any bits are a valid integer.
        let taken = (event.event_type, unsafe { event.element.port_num } as u8);
        // SAFETY: the event came from the call above, and is acknowledged once.
        unsafe { (api.ibv_ack_async_event)(&mut event) };
        Ok(Some(taken))
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        if let Ok(api) = api() {
            // SAFETY: opened by `ListedDevice::open`, and closed once.
            unsafe { (api.ibv_close_device)(self.raw) };
        }
    }
}

/// A context that librdmacm has opened, and will close.
pub(crate) struct BorrowedContext<'a> {
    context: ManuallyDrop<DeviceContext>,
    _owner: PhantomData<&'a ibv_context>,
}

impl BorrowedContext<'_> {
    /// # Safety
    /// `raw` must stay open for the lifetime of the result.
    pub(super) unsafe fn new(raw: *mut ibv_context) -> Self {
        Self { context: ManuallyDrop::new(DeviceContext { raw }), _owner: PhantomData }
    }
}

impl Deref for BorrowedContext<'_> {
    type Target = DeviceContext;

    fn deref(&self) -> &DeviceContext {
        &self.context
    }
}

/// The name of the network interface with that index.
pub(crate) fn interface_name(index: u32) -> Option<String> {
    if index == 0 {
        return None;
    }
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call asks for.
    let result = unsafe { libc::if_indextoname(index, name.as_mut_ptr()) };
    let is_found = !result.is_null();
    is_found.then(|| text(&name))
}

/// Every IP address of this network namespace, with its interface.
pub(crate) fn interface_addresses() -> Vec<(String, IpAddr)> {
    let mut first = ptr::null_mut();
    // SAFETY: `first` is valid for a write.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Vec::new();
    }
    let mut addresses = Vec::new();
    let mut next = first;
    // SAFETY: the list is valid until it is freed. Each name ends in a zero, and each address is
    // null or of the type that its family says.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let ip = match entry.ifa_addr.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    IpAddr::from(address.sin_addr.s_addr.to_ne_bytes())
                }
                Some(libc::AF_INET6) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    IpAddr::from(address.sin6_addr.s6_addr)
                }
                _ => continue,
            };
            // An IPv4 address may carry a label, as in "eth0:1".
            let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            addresses.push((label.split(':').next().unwrap_or_default().to_owned(), ip));
        }
        libc::freeifaddrs(first);
    }
    addresses
}
