//! The runtime of a sanitizer that the host program was built with.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

/// Looks up a function of that runtime.
///
/// # Safety
/// `F` is the function pointer type of the symbol `name`.
pub unsafe fn find_function<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string, and the caller guarantees the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        // The program must not find this failure in its next `dlerror`.
        libc::dlerror();
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// It takes a source file and a line number.
type Annotation = unsafe extern "C" fn(*const c_char, c_int);

static IGNORE_FUNCTIONS: LazyLock<Option<(Annotation, Annotation)>> = LazyLock::new(|| {
    // SAFETY: that is the signature of ThreadSanitizer's dynamic annotations.
    unsafe {
        find_function(c"AnnotateIgnoreWritesBegin").zip(find_function(c"AnnotateIgnoreWritesEnd"))
    }
});

/// Runs `work`, and hides its memory accesses from ThreadSanitizer, which sees our calls of `memcpy`
/// and `free` but not our locks and atomics.
#[inline]
pub fn ignore_accesses<T>(work: impl FnOnce() -> T) -> T {
    struct Guard(Annotation);

    impl Drop for Guard {
        fn drop(&mut self) {
            // SAFETY: the file name is a C string, and this thread has begun the annotation.
            unsafe { self.0(c"".as_ptr(), 0) };
        }
    }

    let _guard = IGNORE_FUNCTIONS.map(|(begin, end)| {
        // SAFETY: the file name is a C string.
        unsafe { begin(c"".as_ptr(), 0) };
        Guard(end)
    });
    work()
}
