//! Counts the bytes that are allocated.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The benchmark has one thread, so a cheap load and store can replace an atomic add.
static BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call is passed on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.store(bytes() + layout.size(), Relaxed);
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.store(bytes() - layout.size(), Relaxed);
        // SAFETY: the pointer came from `alloc`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub(crate) fn bytes() -> usize {
    BYTES.load(Relaxed)
}
