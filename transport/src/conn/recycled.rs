//! Heap memory for owned copies of ring messages. A thread keeps what it has dropped for its next copies, so a
//! steady stream allocates nothing, and takes no lock.

use std::cell::RefCell;

use crate::pool::SizeClass;

/// The most bytes that one thread keeps: two default rings' worth of messages.
const MAX_KEPT_BYTES: usize = 256 << 10;

/// The unit of allocation, which aligns a message to 16 bytes.
type Word = u128;

thread_local! {
    static FREE_LISTS: RefCell<FreeLists> = const { RefCell::new(FreeLists::EMPTY) };
}

struct FreeLists {
    /// Indexed by size class.
    lists: Vec<Vec<Box<[Word]>>>,
    bytes: usize,
}

impl FreeLists {
    const EMPTY: Self = Self { lists: Vec::new(), bytes: 0 };

    #[inline]
    fn pop(&mut self, class: SizeClass) -> Option<Box<[Word]>> {
        let words = self.lists.get_mut(class.index())?.pop()?;
        self.bytes -= size_of_val(&*words);
        Some(words)
    }

    #[inline]
    fn push(&mut self, words: Box<[Word]>) {
        let size = size_of_val(&*words);
        let index = SizeClass::of(size).index();
        if self.bytes + size > MAX_KEPT_BYTES || index >= self.lists.len() {
            self.make_room(index, size);
        }
        if self.bytes + size <= MAX_KEPT_BYTES {
            self.bytes += size;
            self.lists[index].push(words);
        }
    }

    /// Frees the memory of the other classes if `size` more bytes would not fit, so that sizes which no
    /// longer occur do not fill the lists for good.
    #[cold]
    fn make_room(&mut self, index: usize, size: usize) {
        self.lists.resize_with(self.lists.len().max(index + 1), Vec::new);
        for other in (0..self.lists.len()).rev().filter(|&other| other != index) {
            while self.bytes + size > MAX_KEPT_BYTES
                && let Some(words) = self.lists[other].pop()
            {
                self.bytes -= size_of_val(&*words);
            }
        }
    }
}

/// Bytes that are aligned to 16.
#[derive(Default)]
pub(crate) struct RecycledBytes {
    words: Box<[Word]>,
    len: usize,
}

impl RecycledBytes {
    /// Makes `len` bytes. `fill` must write all of them, since they may hold an earlier message.
    #[inline]
    pub(super) fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        if len == 0 {
            return Self::default();
        }
        let mut words = take_words(len);
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]);
        Self { words, len }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl Drop for RecycledBytes {
    #[inline]
    fn drop(&mut self) {
        if self.len > 0 {
            recycle(std::mem::take(&mut self.words));
        }
    }
}

fn take_words(len: usize) -> Box<[Word]> {
    let class = SizeClass::of(len);
    // A thread that is ending has no lists.
    let recycled = FREE_LISTS.try_with(|lists| lists.borrow_mut().pop(class)).ok().flatten();
    recycled.unwrap_or_else(|| vec![0; class.size() / size_of::<Word>()].into())
}

fn recycle(words: Box<[Word]>) {
    if size_of_val(&*words) <= MAX_KEPT_BYTES {
        let _ = FREE_LISTS.try_with(|lists| lists.borrow_mut().push(words));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make(len: usize) -> RecycledBytes {
        RecycledBytes::filled(len, |bytes| bytes.fill(len as u8))
    }

    #[test]
    fn a_thread_keeps_a_bounded_amount_and_follows_a_change_of_size() {
        let kept =
            |len| FREE_LISTS.with_borrow(|free| free.lists[SizeClass::of(len).index()].len());
        drop(Vec::from_iter((0..1000).map(|_| make(1024))));
        assert_eq!(kept(1024), MAX_KEPT_BYTES / 1024);

        drop(make(4096));
        assert_eq!((kept(4096), kept(1024)), (1, MAX_KEPT_BYTES / 1024 - 4));
        assert_eq!(make(4000).bytes(), [4000_usize as u8; 4000]);

        drop(make(MAX_KEPT_BYTES + 1));
        assert_eq!(FREE_LISTS.with_borrow(|free| free.bytes), MAX_KEPT_BYTES);
    }
}
