//! The parts of libibverbs and librdmacm that Ringway uses, loaded at run time. This crate is
//! internal to `ringway`, and its API may change in any release.
//!
//! Building needs neither the libraries nor their headers. Every item has its C name, and the
//! rdma-core man pages describe it. Exported functions are fields of the [`Api`] table that
//! [`api`] returns; the verbs that C defines inline, such as [`ibv_post_send`], are free functions.
//!
//! A C enum is its integer type here, since a newer library may return values unknown to this
//! crate. An anonymous union appears as the one member that is used.
//!
//! ```
//! match ringway_verbs_sys::api() {
//!     // SAFETY: a null count is allowed, and the list is freed once.
//!     Ok(api) => unsafe {
//!         let list = (api.ibv_get_device_list)(std::ptr::null_mut());
//!         if !list.is_null() {
//!             (api.ibv_free_device_list)(list);
//!         }
//!     },
//!     Err(missing) => eprintln!("{missing}"),
//! }
//! ```

#![allow(non_camel_case_types)]

#[macro_use]
mod declare;

mod cm;
mod constants;
mod device;
mod inline;
mod load;
#[cfg(test)]
mod probe;
mod queue;
mod table;

pub use cm::*;
pub use constants::*;
pub use device::*;
pub use inline::*;
pub use load::*;
pub use queue::*;
pub use table::*;
