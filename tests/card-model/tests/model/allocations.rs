//! The model must not spoil a test that counts the allocations of the code above it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::*;

thread_local! {
    static THREAD_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

struct CountingAllocator;

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        THREAD_ALLOCATIONS.set(THREAD_ALLOCATIONS.get() + 1);
        c!(System.alloc(layout))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        c!(System.dealloc(block, layout));
    }
}

#[test]
fn immediate_timing_allocates_nothing_per_message() {
    let fabric = manual_fabric(0);
    fabric.set_timing(Timing::Immediate);
    let (client, server) = connected(&fabric);
    let allocations = |flags| {
        let before = THREAD_ALLOCATIONS.get();
        server.receive(1, &[]);
        server.arm(false);
        let how = (IBV_WR_RDMA_WRITE_WITH_IMM, IBV_SEND_SIGNALED | flags);
        assert_eq!(client.try_post(2, how, &[client.local(0, 64)], server.remote(0)), 0);
        server.sleep();
        server.expect(1, IBV_WC_SUCCESS);
        client.expect(2, IBV_WC_SUCCESS);
        THREAD_ALLOCATIONS.get() - before
    };
    assert!(allocations(0) > 0, "the first message warms up, and shows that counting works");
    assert_eq!((0..100).map(|n| allocations(n % 2 * IBV_SEND_INLINE)).sum::<u64>(), 0);
}
