//! libc's functions that read a path. A hook replaces the path and jumps to the next definition, so
//! cancellation and variadic arguments need no handling.

#![expect(
    invalid_runtime_symbol_definitions,
    reason = "a naked function passes on the arguments of any signature"
)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::ptr;

use super::{is_device_path, normalize_path, tree};
use crate::call;
use crate::process::IS_OPENING;
use crate::redirect::{Arguments, NextFunction, redirect};

/// Replaces a device path if there is no RNIC, so that the call fails with `ENOENT`.
const MISSING_PATH: &CStr = c"/proc/self/missing";

/// Returns the normalized form of `path`, if it is to be redirected. Other paths need no allocation,
/// because allocators and signal handlers also open files.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn parse_path(path: usize) -> Option<PathBuf> {
    // SAFETY: `path` is not null, so it is a C string.
    let path = (path != 0).then(|| unsafe { CStr::from_ptr(path as _) })?;
    normalize_path(Path::new(OsStr::from_bytes(path.to_bytes()))).filter(|_| !IS_OPENING.get())
}

fn to_c_path(path: PathBuf) -> CString {
    CString::new(path.into_os_string().into_vec()).unwrap_or_else(|_| MISSING_PATH.into())
}

fn translate_path(path: PathBuf) -> CString {
    if !is_device_path(&path) {
        return to_c_path(path);
    }
    call::run_guarded("device files", || tree::prepare_path(&path))
        .map_or_else(|_| MISSING_PATH.into(), to_c_path)
}

/// # Safety
/// `path` is null or a C string.
unsafe fn redirect_path(path: &mut usize) {
    thread_local! {
        /// Keeps the replacement valid during the call.
        static LAST_PATH: RefCell<CString> = RefCell::default();
    }
    // SAFETY: the caller guarantees the same precondition.
    if let Some(device_path) = unsafe { parse_path(*path) } {
        let mut replacement = translate_path(device_path);
        *path = replacement.as_ptr() as usize;
        let swap = |last: &RefCell<_>| std::mem::swap(&mut *last.borrow_mut(), &mut replacement);
        // In an exit handler, the thread's storage is already destroyed.
        if LAST_PATH.try_with(swap).is_err() {
            std::mem::forget(replacement);
        }
    }
}

/// Exports each function. `$choose` has its arguments, and may return a replacement for it.
macro_rules! define_hooks {
    ($($choose:expr => [$($name:ident $(@ $version:literal)?),* $(,)?];)*) => {
        $($(mod $name {
            use super::*;

            pub static NEXT: NextFunction =
                NextFunction::new(concat!(stringify!($name), "\0"))$(.with_version($version))?;

            unsafe extern "C" fn choose_function(arguments: &mut Arguments) -> *mut c_void {
                // SAFETY: these are the caller's arguments for the function.
                unsafe { $choose(arguments) }.unwrap_or_else(|| NEXT.get_address())
            }

            redirect!($name, choose_function);
        })*)*

        /// Resolves every definition at load time, because `dlsym` is not safe in a signal handler.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static RESOLVE_AT_LOAD: extern "C" fn() = {
            extern "C" fn resolve_all() {
                $($($name::NEXT.get_address();)*)*
            }
            resolve_all
        };
    };
}

// Programs that were built for glibc 2.32 or older call `__xstat` in place of `stat`. Before 2.36,
// `dlsym` returns the oldest version of `realpath`.
define_hooks! {
    redirect_argument::<0> => [
        open, open64, __open_2, __open64_2, fopen, fopen64, opendir, scandir, scandir64, chdir,
        stat, stat64, lstat, lstat64, access, eaccess, euidaccess, readlink, __readlink_chk,
        getxattr, lgetxattr, listxattr, llistxattr,
    ];
    redirect_argument::<1> => [
        openat, openat64, __openat_2, __openat64_2, fstatat, fstatat64, statx, faccessat, readlinkat,
        __xstat @ c"GLIBC_2.2.5", __xstat64 @ c"GLIBC_2.2.5",
        __lxstat @ c"GLIBC_2.2.5", __lxstat64 @ c"GLIBC_2.2.5",
    ];
    redirect_argument::<2> => [__fxstatat @ c"GLIBC_2.4", __fxstatat64 @ c"GLIBC_2.4"];
    choose_realpath => [realpath @ c"GLIBC_2.3", __realpath_chk];
}

/// # Safety
/// Argument `INDEX` is null or a C string.
unsafe fn redirect_argument<const INDEX: usize>(arguments: &mut Arguments) -> Option<*mut c_void> {
    // SAFETY: the caller guarantees the same precondition.
    unsafe { redirect_path(&mut arguments[INDEX]) };
    None
}

/// # Safety
/// The first argument is null or a C string.
unsafe fn choose_realpath([path, ..]: &mut Arguments) -> Option<*mut c_void> {
    // SAFETY: the caller guarantees the same precondition.
    unsafe {
        if is_device_path(&parse_path(*path)?) {
            return Some(resolve_device_path as _);
        }
        redirect_path(path);
        None
    }
}

/// `realpath` for a device path. The result does not reveal the runtime directory.
///
/// # Safety
/// `path` is a C string, and `buffer` is null or has `PATH_MAX` bytes.
unsafe extern "C" fn resolve_device_path(path: usize, buffer: *mut c_char) -> *mut c_char {
    // SAFETY: `access` fails for a path that does not fit `PATH_MAX` bytes.
    unsafe {
        let resolved = to_c_path(parse_path(path).unwrap_or_default());
        match libc::access(resolved.as_ptr(), libc::F_OK) {
            0 if buffer.is_null() => libc::strdup(resolved.as_ptr()),
            0 => libc::strcpy(buffer, resolved.as_ptr()),
            _ => ptr::null_mut(),
        }
    }
}
