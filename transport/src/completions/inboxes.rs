//! The completions that have been polled from a group's queues, and wait for their connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::device_queues::FailedVerb;
use super::wake_slot::WakeSlots;
use crate::sys::verbs::channel::CompletionChannel;
use crate::sys::verbs::completion::{QpTag, QpTagMap, WorkCompletion};

/// Lets a connection see without the group's lock that its inbox is empty. The flag is set before the
/// connection is woken, and `WakeSlot` orders the two. The lock orders the rest, so accesses are relaxed.
#[derive(Clone, Default)]
pub(super) struct InboxFlag(Arc<AtomicBool>);

impl InboxFlag {
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    fn set(&self, has_news: bool) {
        self.0.store(has_news, Ordering::Relaxed);
    }
}

struct Inbox {
    completions: Vec<WorkCompletion>,
    failure: Option<FailedVerb>,
    flag: InboxFlag,
    wake_slots: Arc<WakeSlots>,
    channel: Arc<CompletionChannel>,
}

#[derive(Default)]
pub(super) struct Inboxes(QpTagMap<Inbox>);

impl Inboxes {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn add(
        &mut self,
        tag: QpTag,
        channel: &Arc<CompletionChannel>,
        wake_slots: &Arc<WakeSlots>,
    ) -> InboxFlag {
        let flag = InboxFlag::default();
        let inbox = Inbox {
            completions: Vec::new(),
            failure: None,
            flag: flag.clone(),
            wake_slots: wake_slots.clone(),
            channel: channel.clone(),
        };
        self.0.insert(tag, inbox);
        flag
    }

    pub(super) fn remove(&mut self, tag: QpTag) {
        self.0.remove(&tag);
    }

    /// Moves each completion to its inbox, and wakes the inbox's connection unless that is `caller`. A tag
    /// is never used again, so the completions of a connection that has gone find no inbox.
    #[inline]
    pub(super) fn route(&mut self, completions: &mut [WorkCompletion], caller: Option<QpTag>) {
        for completion in completions {
            let tag = completion.tag();
            let Some(inbox) = self.0.get_mut(&tag) else { continue };
            inbox.completions.push(std::mem::take(completion));
            // A half that arms takes all that is in the inbox, so only the first completion need wake it.
            if inbox.completions.len() == 1 {
                inbox.flag.set(true);
                if caller != Some(tag) {
                    inbox.wake_slots.wake_both();
                }
            }
        }
    }

    /// Exchanges the completions of `tag` with `empty`, and returns the failure of its queue, if any.
    #[inline]
    pub(super) fn take(
        &mut self,
        tag: QpTag,
        empty: &mut Vec<WorkCompletion>,
    ) -> Result<(), FailedVerb> {
        let inbox = self.0.get_mut(&tag).expect("a member has an inbox");
        std::mem::swap(&mut inbox.completions, empty);
        inbox.flag.set(false);
        inbox.failure.map_or(Ok(()), Err)
    }

    #[cold]
    pub(super) fn fail_members_of(
        &mut self,
        channel: &Arc<CompletionChannel>,
        failure: FailedVerb,
    ) {
        for inbox in self.0.values_mut().filter(|inbox| Arc::ptr_eq(&inbox.channel, channel)) {
            inbox.failure = Some(failure);
            inbox.flag.set(true);
            inbox.wake_slots.wake_both();
        }
    }
}
