//! Lists of weak references that do not fill up with dead entries.

use std::sync::Weak;

/// Appends `entry` to `list`, after removing the dead entries if the list is full. That keeps the
/// list within twice its live entries, even if nothing else ever reads it.
pub(super) fn push_pruned<T: ?Sized>(list: &mut Vec<Weak<T>>, entry: Weak<T>) {
    if list.len() == list.capacity() {
        list.retain(|weak| weak.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(entry);
}
