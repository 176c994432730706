//! Tables of objects by `Handle`, and the entries of the registry.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use crate::raw::Handle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ObjectKind {
    List,
    Context,
    Pd,
    Mr,
    CompChannel,
    Cq,
    Qp,
    EventChannel,
    Id,
    CmEvent,
}

/// What the model records of every live object.
pub(crate) struct RegistryEntry {
    pub(crate) kind: ObjectKind,
    pub(crate) creation_order: u64,
    pub(crate) fabric: Option<usize>,
    pub(crate) context: Option<Handle>,
    /// The threads that fetched its unacknowledged events, one entry for each event.
    pub(crate) unacked: Vec<usize>,
}

/// A destroyed object whose memory is not freed yet.
pub(crate) struct Quarantined {
    pub(crate) handle: Handle,
    pub(crate) fabric: Option<usize>,
    pub(crate) _memory: Box<dyn Send>,
}

/// The objects of one kind.
pub(crate) struct Table<T>(pub(crate) BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        &self.0[&handle]
    }
}

impl<T> IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.0.get_mut(&handle).expect("a live object")
    }
}

impl<T> Table<T> {
    pub(crate) fn add(&mut self, handle: Handle, object: T) -> Handle {
        self.0.insert(handle, object);
        handle
    }

    pub(crate) fn take(&mut self, handle: Handle) -> T {
        self.0.remove(&handle).expect("a live object")
    }

    pub(crate) fn any(&self, matches: impl FnMut(&T) -> bool) -> bool {
        self.0.values().any(matches)
    }

    pub(crate) fn select(&self, matches: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.0.iter().filter(|(_, object)| matches(object)).map(|(handle, _)| *handle).collect()
    }
}
