//! Lists of weak references that do not fill up with dead entries.

use std::sync::Weak;

/// Adds to a list that may rarely be read, and keeps it within twice its live entries.
pub(super) fn push_pruned<T: ?Sized>(list: &mut Vec<Weak<T>>, entry: Weak<T>) {
    if list.len() == list.capacity() {
        list.retain(|known| known.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(entry);
}
