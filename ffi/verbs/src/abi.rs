//! Conversions for the arrays, structures and function tables of the C ABI.

use std::ffi::c_char;
use std::ptr;

/// Returns a C array as a slice. `start` is ignored if `len` is 0.
///
/// # Safety
/// Unless `len` is 0, `start` points to `len` initialized values that outlive the result.
#[inline]
pub unsafe fn slice_from_c<'a, T>(start: *const T, len: usize) -> &'a [T] {
    match len {
        0 => &[],
        // SAFETY: `len` is nonzero, so `start` points to `len` initialized values.
        _ => unsafe { std::slice::from_raw_parts(start, len) },
    }
}

/// Returns `text` as a zero-padded C array. It must be shorter than `N`.
pub fn to_c_string<const N: usize>(text: &[u8]) -> [c_char; N] {
    std::array::from_fn(|index| text.get(index).map_or(0, |&byte| byte as c_char))
}

/// Copies `value` to a structure whose size in the program's headers is `len`, truncating it or padding
/// it with zeroes.
///
/// # Safety
/// `out` points to `len` writable bytes.
pub unsafe fn write_sized<T>(value: &T, out: *mut T, len: usize) {
    let (value, out) = (ptr::from_ref(value).cast::<u8>(), out.cast::<u8>());
    // SAFETY: `out` has `len` writable bytes, and at most `size_of::<T>()` are read from `value`.
    unsafe {
        out.write_bytes(0, len);
        out.copy_from_nonoverlapping(value, len.min(size_of::<T>()));
    }
}

/// Casts `function` to an entry of one of rdma-core's function tables.
///
/// # Safety
/// `function` has the signature `F`, except that references may replace pointers.
pub unsafe fn cast_function<F>(function: *const ()) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*const ()>()) };
    // SAFETY: `F` is the type of `function`, and a reference has the ABI of a pointer.
    Some(unsafe { std::mem::transmute_copy(&function) })
}
