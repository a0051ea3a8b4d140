//! Redirects the `rdma_*` calls of the loaded librdmacm that we neither define nor know to be safe.
//!
//! librdmacm has no dispatch table: a call locks private fields of the id and writes a kernel command
//! to the channel's descriptor. So the first instruction of each such function is replaced with a
//! jump, which covers every way of binding to it. Up to rdma-core 66 there is none to replace.

use std::error::Error;
use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use elf::ElfBytes;
use elf::endian::NativeEndian;
use parking_lot::Mutex;
use rustix::mm::{MprotectFlags, mprotect};

use crate::call;

/// The calls that read no private state and stay librdmacm's, as do all that end in `_str`.
const SAFE_CALLS: [&str; 4] = [
    "rdma_freeaddrinfo",
    "rdma_get_dst_port",
    "rdma_get_src_port",
    "rdma_getaddrinfo",
];

/// `jmp rel32`.
const JUMP_OPCODE: u8 = 0xe9;
const JUMP_LEN: usize = 5;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Call this before the program gets its first id or event channel.
pub fn redirect_unknown_calls() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    // No lock is held across `dlsym`, which takes the dynamic linker's. Repeating this is harmless.
    if !IS_DONE.load(Ordering::Acquire) {
        let result = find_unknown_calls().and_then(|functions| {
            // SAFETY: each has `JUMP_LEN` bytes, and the program has no id to call it with yet.
            (functions.into_iter()).try_for_each(|function| unsafe { write_jump(function) })
        });
        if let Err(error) = result {
            tracing::warn!("cannot redirect the unsupported calls of librdmacm: {error}");
        }
        IS_DONE.store(true, Ordering::Release);
    }
}

/// Every call that librdmacm has added since its first release returns an `int`.
extern "C" fn fail_unknown_call() -> c_int {
    call::return_minus_one("librdmacm", || {
        Err(call::Error::unsupported("calls newer than rdma-core 66"))
    })
}

/// Returns the address that `name` binds to, and the library that contains it.
fn resolve_symbol(name: &CStr) -> Option<(*mut c_void, libc::Dl_info)> {
    let mut library = MaybeUninit::uninit();
    // SAFETY: `name` is a C string, and `dladdr` fills `library` if it returns nonzero.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (libc::dladdr(address, library.as_mut_ptr()) != 0).then(|| (address, library.assume_init()))
    }
}

fn find_unknown_calls() -> Result<Vec<*mut c_void>> {
    let (_, rdmacm) = resolve_symbol(c"rdma_freeaddrinfo").ok_or("it is not loaded")?;
    // SAFETY: `dladdr` returned a C string that lasts as long as librdmacm, which we depend on.
    let path = unsafe { CStr::from_ptr(rdmacm.dli_fname) };
    let file = std::fs::read(OsStr::from_bytes(path.to_bytes()))?;
    let symbol_table = ElfBytes::<NativeEndian>::minimal_parse(&file)?.dynamic_symbol_table()?;
    let (symbols, names) = symbol_table.ok_or("it has no dynamic symbol table")?;
    let mut functions = Vec::new();
    for symbol in symbols {
        let name = names.get(symbol.st_name as usize)?;
        if symbol.st_symtype() == elf::abi::STT_FUNC
            && symbol.st_size >= JUMP_LEN as u64
            && name.starts_with("rdma_")
            && !name.ends_with("_str")
            && !SAFE_CALLS.contains(&name)
            && let Some((address, library)) = resolve_symbol(&CString::new(name)?)
            && library.dli_fbase == rdmacm.dli_fbase
        {
            functions.push(address);
        }
    }
    Ok(functions)
}

/// # Safety
/// `function` starts at least `JUMP_LEN` bytes of code that no thread is executing.
unsafe fn write_jump(function: *mut c_void) -> Result<()> {
    static PAGE_PROTECTION: Mutex<()> = Mutex::new(());
    let target = (fail_unknown_call as *const ()).addr();
    let displacement = i32::try_from(target.wrapping_sub(function.addr() + JUMP_LEN) as isize)?;
    let mut jump = [JUMP_OPCODE; JUMP_LEN];
    jump[1..].copy_from_slice(&displacement.to_le_bytes());
    let page_offset = function.addr() % rustix::param::page_size();
    let page = function.wrapping_byte_sub(page_offset);
    let (len, executable) = (
        page_offset + JUMP_LEN,
        MprotectFlags::READ | MprotectFlags::EXEC,
    );
    let _guard = PAGE_PROTECTION.lock();
    // SAFETY: the pages are a private mapping of code, and stay executable for other threads.
    unsafe {
        mprotect(page, len, executable | MprotectFlags::WRITE)?;
        function.cast::<[u8; JUMP_LEN]>().write(jump);
        Ok(mprotect(page, len, executable)?)
    }
}
