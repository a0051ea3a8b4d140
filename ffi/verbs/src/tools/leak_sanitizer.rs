//! Exempts this library's allocations from LeakSanitizer's reports.
//!
//! Its objects live until the program destroys them, and `rnic exec --stat` counts those that remain.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;

use rnic_os::sanitizer::find_function;

static IGNORE_OBJECT: OnceLock<unsafe extern "C" fn(*const u8)> = OnceLock::new();

/// Does nothing in a program without LeakSanitizer.
pub fn exempt_later_allocations() {
    // SAFETY: that is the signature in `sanitizer/lsan_interface.h`.
    if let Some(ignore_object) = unsafe { find_function(c"__lsan_ignore_object") } {
        let _ = IGNORE_OBJECT.set(ignore_object);
    }
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

#[inline]
fn exempt_block(block: *mut u8) -> *mut u8 {
    if let Some(ignore_object) = IGNORE_OBJECT.get() {
        // SAFETY: it accepts any pointer.
        unsafe { ignore_object(block) };
    }
    block
}

// SAFETY: every call is passed to `System` unchanged.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees the same preconditions.
        exempt_block(unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees the same preconditions.
        exempt_block(unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller guarantees the same preconditions.
        exempt_block(unsafe { System.realloc(block, layout, new_size) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees the same preconditions.
        unsafe { System.dealloc(block, layout) }
    }
}
