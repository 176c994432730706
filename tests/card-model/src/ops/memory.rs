//! Protection domains, memory regions and locked memory.
//!
//! Invariant: the card accesses registered memory only through `resolve`, which checks every
//! access.

use std::collections::BTreeSet;

use ringway_verbs_sys::*;

use crate::objects::memory::{Access, Mr, Pd};
use crate::objects::table::ObjectKind;
use crate::raw::{self, CStruct, Handle, Span, Spans, VerbResult};
use crate::world::World;
use crate::{Region, Rule};

/// A key is a region's number, which is never reused, and a low byte that tells an `lkey` from an
/// `rkey`.
const LKEY_TAG: u32 = 0x11;
const RKEY_TAG: u32 = 0x22;

impl World {
    pub(crate) fn alloc_pd(&mut self, context: Handle) -> VerbResult<Handle> {
        self.begin_kernel_verb("ibv_alloc_pd", context, ObjectKind::Context)?;
        self.check_object_limit(
            &self.pds,
            context,
            self.cards[self.card_of(context)].profile.max_pd,
        )?;
        let c_struct = CStruct::new(ibv_pd { context: context as _, handle: 0 });
        self.register_in(c_struct.handle(), ObjectKind::Pd, context);
        Ok(self.pds.add(c_struct.handle(), Pd { c_struct, children: 0 }))
    }

    pub(crate) fn dealloc_pd(&mut self, pd: Handle) -> VerbResult {
        self.begin_verb("ibv_dealloc_pd", pd, ObjectKind::Pd)?;
        if self.pds[pd].children > 0 {
            let detail = "ibv_dealloc_pd with regions or QPs left";
            return self.fail_with_violation(pd, Rule::DestroyOrder, libc::EBUSY, detail);
        }
        let result = self.check_device_present(pd);
        let Pd { c_struct, .. } = self.pds.take(pd);
        self.quarantine(pd, c_struct);
        result
    }

    /// Charges bytes to a card's locked memory.
    pub(super) fn pin(&mut self, card: usize, bytes: usize) -> VerbResult {
        let card = &mut self.cards[card];
        if card.pinned + bytes > card.memlock_limit {
            return Err(if card.memlock_limit == 0 { libc::EPERM } else { libc::ENOMEM });
        }
        card.pinned += bytes;
        Ok(())
    }

    pub(crate) fn reg_mr(
        &mut self,
        pd: Handle,
        address: usize,
        length: usize,
        access: i32,
    ) -> VerbResult<Handle> {
        self.begin_kernel_verb("ibv_reg_mr", pd, ObjectKind::Pd)?;
        let context = self.context_of(pd);
        let card = self.card_of(pd);
        let profile = &self.cards[card].profile;
        let remotely_written = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        if length == 0
            || length as u64 > profile.max_mr_size
            || address.saturating_add(length) > isize::MAX as usize
            || (remotely_written && access & IBV_ACCESS_LOCAL_WRITE == 0)
        {
            return Err(libc::EINVAL);
        }
        self.check_object_limit(&self.mrs, context, profile.max_mr)?;
        let pages = raw::pages(address, length);
        if !raw::is_mapped(&pages) {
            return Err(libc::EFAULT);
        }
        self.pin(card, pages.len())?;
        self.regions_created += 1;
        let number = self.regions_created;
        let c_struct = CStruct::new(ibv_mr {
            context: context as _,
            pd: pd as _,
            addr: address as _,
            length,
            handle: number,
            lkey: number << 8 | LKEY_TAG,
            rkey: number << 8 | RKEY_TAG,
        });
        self.register_in(c_struct.handle(), ObjectKind::Mr, context);
        self.region_numbers.insert(number, c_struct.handle());
        let region = Region { address, length, access, domain: pd };
        self.pds[pd].children += 1;
        Ok(self.mrs.add(c_struct.handle(), Mr { c_struct, region, number, users: BTreeSet::new() }))
    }

    pub(crate) fn dereg_mr(&mut self, handle: Handle) -> VerbResult {
        self.begin_verb("ibv_dereg_mr", handle, ObjectKind::Mr)?;
        let result = self.check_device_present(handle);
        let Mr { c_struct, region, number, users } = self.mrs.take(handle);
        self.pds[region.domain].children -= 1;
        self.region_numbers.remove(&number);
        if users
            .iter()
            .filter_map(|qp| self.qps.0.get(qp))
            .any(|qp| qp.settings.domain == region.domain && qp.needs(number << 8 | LKEY_TAG))
        {
            let detail = "ibv_dereg_mr while a posted request needs the region";
            self.record_violation(handle, Rule::AccessAfterDeregistration, detail);
        }
        let pages = raw::pages(region.address, region.length);
        if !raw::is_mapped(&pages) {
            self.record_violation(handle, Rule::UnmappedWhileRegistered, format!("{region:x?}"));
        }
        let card = self.card_of(handle);
        self.cards[card].pinned -= pages.len();
        self.quarantine(handle, c_struct);
        result
    }

    /// Checks a scatter/gather list against the regions of `pd`. The spans are valid while the lock
    /// is held.
    pub(super) fn resolve(
        &self,
        pd: Handle,
        sg_list: &[ibv_sge],
        access: Access,
    ) -> Result<Spans, Rule> {
        let (tag, required_access) = match access {
            Access::LocalRead => (LKEY_TAG, 0),
            Access::LocalWrite => (LKEY_TAG, IBV_ACCESS_LOCAL_WRITE),
            Access::RemoteRead => (RKEY_TAG, IBV_ACCESS_REMOTE_READ),
            Access::RemoteWrite => (RKEY_TAG, IBV_ACCESS_REMOTE_WRITE),
        };
        let mut spans = Spans::new();
        // Nothing is checked for zero bytes.
        for entry in sg_list.iter().filter(|entry| entry.length > 0) {
            let number = entry.lkey >> 8;
            if entry.lkey & 0xff != tag || !(1..=self.regions_created).contains(&number) {
                return Err(Rule::BadKey);
            }
            let mr = self.region_numbers.get(&number).ok_or(Rule::AccessAfterDeregistration)?;
            let region = &self.mrs[*mr].region;
            let (address, length) = (entry.addr as usize, entry.length as usize);
            if region.domain != pd {
                return Err(Rule::BadKey);
            }
            if region.access & required_access != required_access {
                return Err(Rule::AccessDenied);
            }
            if address < region.address
                || address.saturating_add(length) > region.address + region.length
            {
                return Err(Rule::OutOfBounds);
            }
            // SAFETY: the bytes lie in a live region, whose owner keeps it valid until
            // `ibv_dereg_mr`, and that needs the lock.
            spans.push(unsafe { Span::new(address, length) });
        }
        Ok(spans)
    }

    /// Like `resolve` for the domain of `qp`, but records what is wrong, and that `qp` uses the regions.
    pub(super) fn resolve_or_report(
        &mut self,
        qp: Handle,
        sg_list: &[ibv_sge],
        access: Access,
    ) -> Option<Spans> {
        for entry in sg_list {
            if let Some(&mr) = self.region_numbers.get(&(entry.lkey >> 8)) {
                self.mrs[mr].users.insert(qp);
            }
        }
        match self.resolve(self.qps[qp].settings.domain, sg_list, access) {
            Ok(spans) => Some(spans),
            Err(rule) => {
                self.record_violation(qp, rule, format!("{access:?} of {sg_list:x?}"));
                None
            }
        }
    }
}
