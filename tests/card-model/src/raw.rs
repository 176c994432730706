//! Raw memory: the C structs that the model hands out, and the application's buffers.

use std::ops::Range;
use std::ptr::NonNull;

/// The address of a C struct, which is how callers name an object.
pub(crate) type Handle = usize;

/// The result of a verb. The error is an `errno` value.
pub(crate) type VerbResult<T = ()> = Result<T, i32>;

/// A C struct at a fixed address. Callers hold pointers to it, so it is never borrowed as a whole.
pub(crate) struct CStruct<T>(NonNull<T>);

// SAFETY: the structs are plain data, and the model touches them only under its lock.
unsafe impl<T> Send for CStruct<T> {}

impl<T> CStruct<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    pub(crate) fn ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub(crate) fn handle(&self) -> Handle {
        self.ptr() as Handle
    }
}

impl<T> Drop for CStruct<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box in `new`.
        drop(unsafe { Box::from_raw(self.ptr()) });
    }
}

/// Writes one field of a [`CStruct`] struct.
macro_rules! set {
    ($c_struct:expr, $($field:ident).+ = $value:expr) => {{
        let (target, value) = ($crate::raw::CStruct::ptr(&$c_struct), $value);
        // SAFETY: the struct is live, and the real library writes this field in the same call.
        unsafe { (*target).$($field).+ = value };
    }};
}

/// Reads one field of a [`CStruct`] struct.
macro_rules! get {
    ($c_struct:expr, $field:ident) => {{
        let source = $crate::raw::CStruct::ptr(&$c_struct);
        // SAFETY: the struct is live, and the real library reads this field in the same call.
        unsafe { (*source).$field }
    }};
}

/// Bytes that the card may access: inside a live memory region, or in the card's own copy of inline
/// data.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    address: usize,
    length: usize,
}

pub(crate) type Spans = smallvec::SmallVec<[Span; 2]>;

impl Span {
    /// # Safety
    ///
    /// The bytes stay valid for as long as the span is used.
    pub(crate) unsafe fn new(address: usize, length: usize) -> Self {
        Self { address, length }
    }
}

/// The address of the byte at `offset` in a list of spans, and how many bytes follow it there.
fn locate(spans: &[Span], mut offset: usize) -> (usize, usize) {
    for span in spans {
        if offset < span.length {
            return (span.address + offset, span.length - offset);
        }
        offset -= span.length;
    }
    unreachable!("lengths are checked before a copy")
}

/// Copies the bytes `range` of a message from one scatter/gather list to another.
pub(crate) fn copy(from: &[Span], to: &[Span], mut range: Range<usize>) {
    while !range.is_empty() {
        let (source, available) = locate(from, range.start);
        let (target, room) = locate(to, range.start);
        let count = range.len().min(available).min(room);
        // SAFETY: both ranges lie inside spans.
        unsafe { std::ptr::copy(source as *const u8, target as *mut u8, count) };
        range.start += count;
    }
}

/// A checksum that any change within one word alters.
pub(crate) fn checksum(spans: &[Span]) -> u64 {
    // An odd multiplier keeps each step one-to-one; this one is 2^64 over the golden ratio.
    let mix =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    let mut sum = 0;
    for span in spans {
        let mut at = span.address;
        let end = span.address + span.length;
        while at + 8 <= end {
            // SAFETY: the word lies inside the span.
            sum = mix(sum, unsafe { (at as *const u64).read_unaligned() });
            at += 8;
        }
        for at in at..end {
            // SAFETY: the byte lies inside the span.
            sum = mix(sum, unsafe { (at as *const u8).read() }.into());
        }
    }
    sum
}

/// The whole pages that hold `length` bytes at `address`.
pub(crate) fn pages(address: usize, length: usize) -> Range<usize> {
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    address / page * page..(address + length).next_multiple_of(page)
}

pub(crate) fn is_mapped(pages: &Range<usize>) -> bool {
    // SAFETY: this advice changes no contents. It fails if the range has a hole.
    unsafe { libc::madvise(pages.start as *mut _, pages.len(), libc::MADV_NORMAL) == 0 }
}

/// An id of the calling thread. Unlike `thread::current`, this works while a thread or the process
/// exits.
pub(crate) fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Fills a C string field, cutting the text short if need be.
pub(crate) fn c_string_field<const N: usize>(text: &str) -> [libc::c_char; N] {
    let mut field = [0; N];
    for (to, from) in field[..N - 1].iter_mut().zip(text.bytes()) {
        *to = from as libc::c_char;
    }
    field
}

pub(crate) fn c_address(address: std::net::SocketAddr) -> libc::sockaddr_storage {
    let mut storage = socket2::SockAddr::from(address).as_storage();
    // SAFETY: the storage is a `sockaddr_storage`.
    unsafe { *storage.view_as() }
}
