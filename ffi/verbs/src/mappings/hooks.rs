//! The libc functions that change a mapping. Each hook restricts the MRs that the call affects, and
//! then calls the next definition, which UCX, Open MPI or libfabric may have patched for its own cache.
//!
//! Every function here takes up to six integer arguments, so all are handled as their system calls.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use libc::{
    SYS_brk, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_pkey_mprotect,
    SYS_shmat, SYS_shmdt,
};
use rnic_api::raw::PageState;
use rustix::mm::{Advice, madvise};

use super::index::{is_registered, relax_pages, restrict_pages};
use crate::call;
use crate::redirect::{Arguments, NextFunction, redirect};

/// Makes accesses to a range fault. The `libc` crate lacks it.
const MADV_GUARD_INSTALL: c_int = 102;

type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

/// A libc function that is intercepted.
pub struct Hook {
    number: c_long,
    /// The definition after ours, for calls from other libraries.
    pub next: NextFunction,
    /// libc's definition, for its internal calls. It is set before they are redirected.
    pub original: AtomicPtr<c_void>,
    /// What those calls are redirected to.
    pub internal_entry: Function,
}

macro_rules! hooks {
    ($($name:ident = $number:ident),* $(,)?) => {
        $(mod $name {
            use super::*;

            pub static HOOK: Hook = Hook {
                number: $number,
                next: NextFunction::new(concat!(stringify!($name), "\0")),
                original: AtomicPtr::new(std::ptr::null_mut()),
                internal_entry: enter::<true>,
            };

            unsafe extern "C" fn enter<const IS_INTERNAL: bool>(
                a: usize, b: usize, c: usize, d: usize, e: usize, f: usize,
            ) -> usize {
                // SAFETY: these are the caller's arguments for the function that `HOOK` names.
                unsafe { HOOK.call_function(IS_INTERNAL, [a, b, c, d, e, f]) }
            }

            /// It is naked, so that its signature cannot conflict with the standard library's declaration.
            /// libfabric, UCX and Open MPI overwrite its first 12 to 20 bytes, so it is padded to 32.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!("jmp {}", ".fill 27, 1, 0xcc", sym enter::<false>)
            }
        })*

        pub static HOOKS: &[&Hook] = &[$(&$name::HOOK),*];
    };
}

hooks! {
    munmap = SYS_munmap,
    mmap = SYS_mmap,
    mmap64 = SYS_mmap,
    mremap = SYS_mremap,
    mprotect = SYS_mprotect,
    pkey_mprotect = SYS_pkey_mprotect,
    madvise = SYS_madvise,
    brk = SYS_brk,
    shmat = SYS_shmat,
    shmdt = SYS_shmdt,
}

/// Resolves every definition at load time, because `dlsym` is not safe inside `malloc` or a signal handler.
#[used]
#[unsafe(link_section = ".init_array")]
static RESOLVE_AT_LOAD: extern "C" fn() = {
    extern "C" fn resolve_all() {
        NEXT_SYSCALL.get_address();
        for hook in HOOKS {
            hook.next.get_address();
        }
    }
    resolve_all
};

impl Hook {
    /// # Safety
    /// `arguments` are valid for the function.
    unsafe fn call_function(&self, is_internal: bool, arguments: Arguments) -> usize {
        let address = match is_internal {
            true => self.original.load(Relaxed),
            false => self.next.get_address(),
        };
        // SAFETY: it is a libc function whose arguments are all passed in integer registers, where
        // surplus ones are ignored. The caller guarantees their values.
        intercept_call(self.number, arguments, |[a, b, c, d, e, f]| unsafe {
            std::mem::transmute::<*mut c_void, Function>(address)(a, b, c, d, e, f)
        })
    }
}

// Memory hooks that replace libc's functions make their system calls through `syscall`.
redirect!(syscall, choose_syscall);

static NEXT_SYSCALL: NextFunction = NextFunction::new("syscall\0");

extern "C" fn choose_syscall([number, ..]: &mut Arguments) -> *mut c_void {
    match HOOKS.iter().any(|hook| hook.number == *number as c_long) {
        true => intercept_syscall as _,
        false => NEXT_SYSCALL.get_address(),
    }
}

unsafe extern "C" fn intercept_syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> usize {
    // SAFETY: these are the caller's arguments for that system call.
    intercept_call(number, [a, b, c, d, e, f], |arguments| unsafe {
        make_syscall(number, arguments)
    })
}

/// # Safety
/// `arguments` are valid for the system call `number`.
unsafe fn make_syscall(number: c_long, [a, b, c, d, e, f]: Arguments) -> usize {
    type Syscall = unsafe extern "C" fn(c_long, ...) -> usize;
    let address = NEXT_SYSCALL.get_address();
    // SAFETY: that is the signature of `syscall`, and the caller guarantees the arguments.
    unsafe { std::mem::transmute::<*mut c_void, Syscall>(address)(number, a, b, c, d, e, f) }
}

/// Replaces the dynamic loader's private `munmap`, which `dlclose` calls.
pub unsafe extern "C" fn unmap_for_loader(address: usize, len: usize) -> usize {
    // SAFETY: these are the loader's arguments for `munmap`.
    unsafe { intercept_syscall(SYS_munmap, address, len, 0, 0, 0, 0) }
}

/// The pages of `len` bytes at `address`. There are none if the kernel will refuse the range.
fn get_pages(address: usize, len: usize) -> Range<usize> {
    let page_size = rustix::param::page_size();
    let end = address
        .checked_add(len)
        .and_then(|end| end.checked_next_multiple_of(page_size));
    end.filter(|_| address.is_multiple_of(page_size))
        .map_or(0..0, |end| address..end)
}

fn revoke_pages(pages: &Range<usize>) {
    restrict_pages(pages, PageState::Unmapped);
}

/// Whether `result` is -1, as an `int` or as an address.
fn has_failed(result: usize) -> bool {
    result as c_int == -1
}

/// Makes the system call `number` through `call`, after restricting the MRs that it affects.
fn intercept_call(
    number: c_long,
    arguments: Arguments,
    call: impl Fn(Arguments) -> usize,
) -> usize {
    let [address, len, third, fourth, ..] = arguments;
    let pages = get_pages(address, len);
    #[expect(non_upper_case_globals, reason = "libc's names")]
    match number {
        SYS_munmap => revoke_pages(&pages),
        SYS_mmap
            if fourth as c_int & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE)
                == libc::MAP_FIXED =>
        {
            revoke_pages(&pages);
        }
        SYS_mremap => return intercept_remap(arguments, call),
        // A protection key stays with the pages, and the RNIC's threads have no access through it.
        SYS_pkey_mprotect if fourth as c_int > 0 => revoke_pages(&pages),
        SYS_mprotect | SYS_pkey_mprotect => return intercept_protect(&pages, arguments, call),
        SYS_madvise if is_discarded(&pages, third as c_int) => revoke_pages(&pages),
        SYS_brk if address != 0 => {
            // SAFETY: with the address 0, this only returns the current break.
            let current = unsafe { make_syscall(SYS_brk, [0; 6]) };
            let page_size = rustix::param::page_size();
            if address < current {
                revoke_pages(
                    &(address.next_multiple_of(page_size)..current.next_multiple_of(page_size)),
                );
            }
        }
        SYS_shmat => return intercept_attach(arguments, call),
        SYS_shmdt => {
            let len = lock_segments().remove(&address);
            revoke_pages(&get_pages(address, len.unwrap_or(0)));
        }
        _ => {}
    }
    call(arguments)
}

fn intercept_protect(
    pages: &Range<usize>,
    arguments: Arguments,
    call: impl Fn(Arguments) -> usize,
) -> usize {
    let state = match arguments[2] as c_int {
        protection if protection & libc::PROT_WRITE != 0 => PageState::Accessible,
        protection if protection & libc::PROT_READ != 0 => PageState::ReadOnly,
        _ => PageState::Inaccessible,
    };
    if state != PageState::Accessible {
        restrict_pages(pages, state);
    }
    let result = call(arguments);
    if !has_failed(result) {
        relax_pages(pages, state);
    } else if is_registered(pages) {
        // A failed call may have changed some of the pages, so ask the kernel what all of them allow.
        let probes = [
            (Advice::LinuxPopulateWrite, PageState::Accessible),
            (Advice::LinuxPopulateRead, PageState::ReadOnly),
        ];
        let start = std::ptr::without_provenance_mut(pages.start);
        // SAFETY: this advice changes no contents, and the kernel checks the range.
        let is_allowed =
            |(advice, _): &(Advice, _)| unsafe { madvise(start, pages.len(), *advice) }.is_ok();
        if let Some((_, state)) = probes.into_iter().find(is_allowed) {
            relax_pages(pages, state);
        }
    }
    result
}

fn intercept_remap(arguments: Arguments, call: impl Fn(Arguments) -> usize) -> usize {
    let [address, old_len, new_len, flags, new_address, _] = arguments;
    let (old_pages, new_pages) = (get_pages(address, old_len), get_pages(address, new_len));
    let flags = flags as c_int;
    if flags & libc::MREMAP_FIXED != 0 {
        revoke_pages(&get_pages(new_address, new_len));
    }
    if flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0 {
        revoke_pages(&old_pages);
    } else if !new_pages.is_empty() && new_pages.end <= old_pages.end {
        revoke_pages(&(new_pages.end..old_pages.end));
    } else if flags == libc::MREMAP_MAYMOVE && is_registered(&old_pages) {
        // The MR stays valid if the mapping can grow where it is.
        let (errno, result) = (
            call::get_errno(),
            call([address, old_len, new_len, 0, 0, 0]),
        );
        if !has_failed(result) || call::get_errno() != libc::ENOMEM {
            return result;
        }
        call::set_errno(errno);
        revoke_pages(&old_pages);
    }
    call(arguments)
}

/// Whether `advice` detaches `pages` from an MR, as it detaches pinned pages from their address.
fn is_discarded(pages: &Range<usize>, advice: c_int) -> bool {
    match advice {
        libc::MADV_REMOVE | MADV_GUARD_INSTALL => true,
        // A shared mapping keeps its pages. The kernel accepts `MADV_FREE` only for a private one.
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED if is_registered(pages) => {
            let first_page = std::ptr::without_provenance_mut(pages.start);
            // SAFETY: the caller is about to discard this page.
            unsafe { madvise(first_page, 1, Advice::LinuxFree) }.is_ok()
        }
        _ => false,
    }
}

/// The length of each attached System V segment, by address.
fn lock_segments() -> std::sync::MutexGuard<'static, BTreeMap<usize, usize>> {
    static SEGMENTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    SEGMENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn intercept_attach(arguments: Arguments, call: impl Fn(Arguments) -> usize) -> usize {
    let [id, address, flags, ..] = arguments;
    let mut status = MaybeUninit::uninit();
    // SAFETY: `shmctl` fills `status` when it succeeds.
    let len = unsafe {
        match libc::shmctl(id as c_int, libc::IPC_STAT, status.as_mut_ptr()) {
            0 => status.assume_init().shm_segsz,
            _ => return call(arguments),
        }
    };
    if flags as c_int & libc::SHM_REMAP != 0 {
        revoke_pages(&get_pages(
            address - address % rustix::param::page_size(),
            len,
        ));
    }
    let result = call(arguments);
    if !has_failed(result) {
        lock_segments().insert(result, len);
    }
    result
}
