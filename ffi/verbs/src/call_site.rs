//! The location in the program from which it has called this library.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

const MAX_FRAMES: usize = 4;
/// Exceeds the frame of any inline function in `verbs.h` and `rdma_verbs.h`.
const MAX_WRAPPER_FRAME_SIZE: usize = 512;

/// Return addresses, innermost first, and then zeros. Those after the first may be invalid, unless the
/// first is in one of rdma-core's functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallSite([usize; MAX_FRAMES]);

/// `rsp` and `rbp` at the entry of a function. See [`define_entry_point`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CallerFrame {
    stack_pointer: *const usize,
    frame_pointer: *const usize,
}

/// Defines `$name`, which calls `$function` with a [`CallerFrame`] after its three arguments.
macro_rules! define_entry_point {
    ($visibility:vis $name:ident, $function:ident) => {
        #[unsafe(naked)]
        $visibility unsafe extern "C" fn $name() {
            std::arch::naked_asm!("mov rcx, rsp", "mov r8, rbp", "jmp {}", sym $function)
        }
    };
}

pub(crate) use define_entry_point;

impl CallSite {
    /// For the data path, where unwinding would be too slow.
    ///
    /// Without optimization, the caller is an inline function of `verbs.h`, which then has a frame
    /// pointer. `rbp` is followed only while it points just above the previous frame.
    #[inline]
    pub fn from_frame(frame: CallerFrame) -> Self {
        let (mut below, mut next) = (frame.stack_pointer, frame.frame_pointer);
        let mut addresses = [0; MAX_FRAMES];
        // SAFETY: at a function's entry, `rsp` points to its return address.
        addresses[0] = unsafe { below.read() };
        for address in &mut addresses[1..] {
            let distance = next.addr().wrapping_sub(below.addr());
            if !(1..MAX_WRAPPER_FRAME_SIZE).contains(&distance) || !next.addr().is_multiple_of(16) {
                break;
            }
            // SAFETY: these are two aligned words in the frames of this thread's callers.
            let [saved_frame_pointer, return_address] = unsafe { next.cast::<[usize; 2]>().read() };
            (below, next) = (next, ptr::with_exposed_provenance(saved_frame_pointer));
            *address = return_address;
        }
        Self(addresses)
    }

    /// Unwinds the stack up to the first frames outside this library. It does not allocate.
    pub fn capture() -> Self {
        let own_code = get_own_addresses();
        let (mut addresses, mut count) = ([0; MAX_FRAMES], 0);
        // SAFETY: on Linux, the unwinder is thread-safe.
        unsafe {
            backtrace::trace_unsynchronized(|frame| {
                if !own_code.contains(&frame.ip().addr()) {
                    addresses[count] = frame.ip().addr();
                    count += 1;
                }
                count < MAX_FRAMES
            });
        }
        Self(addresses)
    }
}

/// Returns the addresses at which this library is loaded.
fn get_own_addresses() -> Range<usize> {
    unsafe extern "C" {
        /// The linker defines it at the start of each object.
        static __ehdr_start: libc::Elf64_Ehdr;
    }
    let start = (&raw const __ehdr_start).expose_provenance();
    // SAFETY: the ELF header and the program headers that it describes are mapped and read-only.
    let segments: &[libc::Elf64_Phdr] = unsafe {
        let first = ptr::with_exposed_provenance(start + __ehdr_start.e_phoff as usize);
        std::slice::from_raw_parts(first, __ehdr_start.e_phnum.into())
    };
    let len =
        (segments.iter().filter(|it| it.p_type == libc::PT_LOAD)).map(|it| it.p_vaddr + it.p_memsz);
    start..start + len.max().unwrap_or(0) as usize
}

/// Returns the path of the object that contains `address`, and the offset in it.
fn find_object(address: usize) -> Option<(String, usize)> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` fills `info` on success, and `dli_fname` is then a C string.
    unsafe {
        (libc::dladdr(ptr::without_provenance(address), info.as_mut_ptr()) != 0).then_some(())?;
        let info = info.assume_init();
        let path = CStr::from_ptr(info.dli_fname).to_string_lossy();
        Some((path.into_owned(), address - info.dli_fbase.addr()))
    }
}

/// Describes the call before `return_address`. Returns `None` if libc or rdma-core has made it.
fn describe_call(return_address: usize) -> Option<String> {
    let (path, offset) = find_object(return_address.checked_sub(1)?)?;
    let file_name = path.rsplit('/').next().unwrap_or_default();
    if ["libc.so", "ld-linux"]
        .iter()
        .any(|it| file_name.starts_with(it))
    {
        return None;
    }
    let location = format!("{path}+{offset:#x}");
    let mut functions = Vec::new();
    // An inlined function precedes its caller.
    backtrace::resolve(
        ptr::without_provenance_mut::<c_void>(return_address),
        |symbol| {
            let name = symbol.name().map_or("??".into(), |name| name.to_string());
            let (file, line) = (symbol.filename(), symbol.lineno());
            let is_wrapper = match file {
                Some(file) => {
                    file.ends_with("infiniband/verbs.h") || file.ends_with("rdma_verbs.h")
                }
                None => name.starts_with("ibv_") || name.starts_with("rdma_post_"),
            };
            functions.push((!is_wrapper).then(|| match file.zip(line) {
                Some((file, line)) => format!("{name} at {}:{line}", file.display()),
                None => format!("{name} ({location})"),
            }));
        },
    );
    match functions.is_empty() {
        true => Some(location),
        false => functions.into_iter().flatten().next(),
    }
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.into_iter().find_map(describe_call) {
            Some(description) => f.write_str(&description.replace(char::is_control, " ")),
            None => write!(f, "{:#x}", self.0[0]),
        }
    }
}
