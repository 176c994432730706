//! Protection domains, regions and locked memory. Every access by the card is checked here.

use ringway_verbs_sys::*;

use super::{Kind, Outcome, World};
use crate::raw::{self, Key, Shared, Span, Spans};
use crate::{Region, Rule};

/// A key is a region's number, which is never reused, and a last byte that tells the two apart.
const LOCAL: u32 = 0x11;
const REMOTE: u32 = 0x22;

pub(super) struct Pd(Shared<ibv_pd>);

pub(crate) struct Mr {
    c: Shared<ibv_mr>,
    pub(crate) region: Region,
    number: u32,
}

/// What the card wants to do with some bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
}

impl World {
    pub(crate) fn alloc_pd(&mut self, context: Key) -> Outcome<Key> {
        self.begin_on_device("ibv_alloc_pd", context, Kind::Context)?;
        self.room_in(&self.pds, context, self.cards[self.card_of(context)].profile.max_pd)?;
        let c = Shared::new(ibv_pd { context: context as _, handle: 0 });
        self.register_in(c.key(), Kind::Pd, context);
        Ok(self.pds.add(c.key(), Pd(c)))
    }

    pub(crate) fn dealloc_pd(&mut self, pd: Key) -> Outcome {
        self.begin("ibv_dealloc_pd", pd, Kind::Pd)?;
        if self.mrs.any(|mr| mr.region.domain == pd) || self.qps.any(|qp| qp.settings.domain == pd)
        {
            let detail = "ibv_dealloc_pd with regions or QPs left";
            return self.refuse(pd, Rule::DestroyOrder, libc::EBUSY, detail);
        }
        let (outcome, Pd(c)) = (self.device_present(pd), self.pds.take(pd));
        self.bury(pd, c);
        outcome
    }

    /// Charges bytes to a card's locked memory.
    pub(super) fn pin(&mut self, card: usize, bytes: usize) -> Outcome {
        let card = &mut self.cards[card];
        if card.pinned + bytes > card.lock_limit {
            return Err(if card.lock_limit == 0 { libc::EPERM } else { libc::ENOMEM });
        }
        card.pinned += bytes;
        Ok(())
    }

    pub(crate) fn reg_mr(
        &mut self,
        pd: Key,
        address: usize,
        length: usize,
        access: i32,
    ) -> Outcome<Key> {
        self.begin_on_device("ibv_reg_mr", pd, Kind::Pd)?;
        let (context, card) = (self.context_of(pd), self.card_of(pd));
        let profile = &self.cards[card].profile;
        let remotely_written = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        if length == 0
            || length as u64 > profile.max_mr_size
            || address.saturating_add(length) > isize::MAX as usize
            || (remotely_written && access & IBV_ACCESS_LOCAL_WRITE == 0)
        {
            return Err(libc::EINVAL);
        }
        self.room_in(&self.mrs, context, profile.max_mr)?;
        let pages = raw::pages(address, length);
        if !raw::is_mapped(&pages) {
            return Err(libc::EFAULT);
        }
        self.pin(card, pages.len())?;
        self.regions_made += 1;
        let number = self.regions_made;
        let c = Shared::new(ibv_mr {
            context: context as _,
            pd: pd as _,
            addr: address as _,
            length,
            handle: number,
            lkey: number << 8 | LOCAL,
            rkey: number << 8 | REMOTE,
        });
        self.register_in(c.key(), Kind::Mr, context);
        self.region_numbers.insert(number, c.key());
        let region = Region { address, length, access, domain: pd };
        Ok(self.mrs.add(c.key(), Mr { c, region, number }))
    }

    pub(crate) fn dereg_mr(&mut self, key: Key) -> Outcome {
        self.begin("ibv_dereg_mr", key, Kind::Mr)?;
        let (outcome, Mr { c, region, number }) = (self.device_present(key), self.mrs.take(key));
        self.region_numbers.remove(&number);
        if self.qps.any(|qp| qp.settings.domain == region.domain && qp.needs(number << 8 | LOCAL)) {
            let detail = "ibv_dereg_mr while a posted request needs the region";
            self.violate(key, Rule::AccessAfterDeregistration, detail);
        }
        let pages = raw::pages(region.address, region.length);
        if !raw::is_mapped(&pages) {
            self.violate(key, Rule::UnmappedWhileRegistered, format!("{region:x?}"));
        }
        let card = self.card_of(key);
        self.cards[card].pinned -= pages.len();
        self.bury(key, c);
        outcome
    }

    /// Checks entries against the regions of `pd`. The spans are good while the lock is held.
    pub(super) fn resolve(
        &self,
        pd: Key,
        entries: &[ibv_sge],
        access: Access,
    ) -> Result<Spans, Rule> {
        let (kind, flag) = match access {
            Access::LocalRead => (LOCAL, 0),
            Access::LocalWrite => (LOCAL, IBV_ACCESS_LOCAL_WRITE),
            Access::RemoteRead => (REMOTE, IBV_ACCESS_REMOTE_READ),
            Access::RemoteWrite => (REMOTE, IBV_ACCESS_REMOTE_WRITE),
        };
        let mut spans = Spans::new();
        // Nothing is checked for zero bytes.
        for entry in entries.iter().filter(|entry| entry.length > 0) {
            let number = entry.lkey >> 8;
            if entry.lkey & 0xff != kind || !(1..=self.regions_made).contains(&number) {
                return Err(Rule::BadKey);
            }
            let mr = self.region_numbers.get(&number).ok_or(Rule::AccessAfterDeregistration)?;
            let region = &self.mrs[*mr].region;
            let (address, length) = (entry.addr as usize, entry.length as usize);
            if region.domain != pd {
                return Err(Rule::BadKey);
            }
            if region.access & flag != flag {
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

    /// Like `resolve` for the domain of `qp`, but records what is wrong.
    pub(super) fn resolve_or_report(
        &mut self,
        qp: Key,
        entries: &[ibv_sge],
        access: Access,
    ) -> Option<Spans> {
        let spans = self.resolve(self.qps[qp].settings.domain, entries, access);
        spans.map_err(|rule| self.violate(qp, rule, format!("{access:?} of {entries:x?}"))).ok()
    }
}
