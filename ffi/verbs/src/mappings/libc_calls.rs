//! Redirects glibc's internal calls of the hooked functions, which bypass symbol interposition.
//!
//! It rewrites the displacement of each direct `call` or `jmp` to such a function, and not the
//! function's entry, because UCX, Open MPI and libfabric overwrite that. So both sets of hooks run,
//! whichever was installed first.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rustix::mm::{MprotectFlags, mprotect};

use super::hooks::{HOOKS, unmap_for_loader};

const CALL_OPCODE: u8 = 0xE8;
const JUMP_OPCODE: u8 = 0xE9;
/// The opcode and a 32-bit displacement from the next instruction.
const BRANCH_LEN: usize = 5;

/// `mov $SYS_munmap, %eax; syscall`: the start of the dynamic loader's `munmap`, which has no symbol.
const LOADER_MUNMAP: &[u8] = &[0xB8, libc::SYS_munmap as u8, 0, 0, 0, 0x0F, 0x05];
/// `endbr64`, which precedes it on some distributions.
const END_BRANCH: &[u8] = &[0xF3, 0x0F, 0x1E, 0xFA];

/// Patches libc and the dynamic loader. Call it once.
pub fn redirect_internal_calls() -> io::Result<()> {
    let mut redirections = Vec::new();
    for hook in HOOKS {
        let original = find_libc_symbol(hook.next.name)?;
        hook.original.store(original, Relaxed);
        redirections.push((original.addr(), hook.internal_entry as usize));
    }
    Code::find_segment(redirections[0].0)?.redirect_branches(&redirections)?;

    let loader = Code::find_segment(find_libc_symbol(c"__tls_get_addr")?.addr())?;
    let Some(offset) = memchr::memmem::find(loader.get_bytes(), LOADER_MUNMAP) else {
        return Err(io::Error::other(
            "the dynamic loader's munmap was not found",
        ));
    };
    let prefix = &loader.get_bytes()[..offset];
    let entry = loader.start + prefix.strip_suffix(END_BRANCH).unwrap_or(prefix).len();
    loader.redirect_branches(&[(entry, unmap_for_loader as *const () as usize)])
}

/// Looks `name` up in libc and in the dynamic loader, which it depends on.
fn find_libc_symbol(name: &CStr) -> io::Result<*mut c_void> {
    // SAFETY: both are C strings, and with `RTLD_NOLOAD` no code is loaded or run.
    let address = unsafe {
        let handle = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!handle.is_null()).then(|| libc::dlsym(handle, name.as_ptr()))
    };
    (address.filter(|address| !address.is_null()))
        .ok_or_else(|| io::Error::other(format!("libc has no symbol {name:?}")))
}

/// An executable segment of a library that is never unloaded.
struct Code {
    start: usize,
    len: usize,
}

impl Code {
    /// The segment that contains `address`.
    fn find_segment(address: usize) -> io::Result<Self> {
        unsafe extern "C" fn visit_object(
            info: *mut libc::dl_phdr_info,
            _: usize,
            result: *mut c_void,
        ) -> c_int {
            // SAFETY: `dl_iterate_phdr` passes a valid description, and the `Code` below.
            let (info, result) = unsafe { (&*info, &mut *result.cast::<Code>()) };
            // SAFETY: the description has that many program headers.
            let headers =
                unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            let segment = (headers.iter())
                .filter(|header| {
                    header.p_type == libc::PT_LOAD && header.p_flags == libc::PF_R | libc::PF_X
                })
                .map(|header| Code {
                    start: info.dlpi_addr.wrapping_add(header.p_vaddr) as usize,
                    len: header.p_memsz as usize,
                })
                .find(|segment| result.start.wrapping_sub(segment.start) < segment.len);
            segment.map(|segment| *result = segment).is_some().into()
        }
        let mut result = Self {
            start: address,
            len: 0,
        };
        // SAFETY: the callback has the required signature, and `result` outlives the call.
        match unsafe { libc::dl_iterate_phdr(Some(visit_object), (&raw mut result).cast()) } {
            0 => Err(io::Error::other(format!(
                "no code segment contains {address:#x}"
            ))),
            _ => Ok(result),
        }
    }

    fn get_bytes(&self) -> &[u8] {
        // SAFETY: the segment is readable and stays mapped, and no caller keeps this across a patch.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.start), self.len)
        }
    }

    /// Sends each branch to the first address of a pair to the second.
    ///
    /// Other bytes pass for such a branch only if all 40 bits match by chance.
    fn redirect_branches(&self, redirections: &[(usize, usize)]) -> io::Result<()> {
        let bytes = self.get_bytes();
        let patches: Vec<_> = memchr::memchr2_iter(CALL_OPCODE, JUMP_OPCODE, bytes)
            .filter_map(|offset| {
                let displacement = i32::from_le_bytes(*bytes[offset + 1..].first_chunk()?);
                let next_instruction = self.start + offset + BRANCH_LEN;
                let target = next_instruction.wrapping_add_signed(displacement as isize);
                let (_, hook) = redirections
                    .iter()
                    .find(|(function, _)| *function == target)?;
                Some((next_instruction, *hook))
            })
            .collect();
        let mut trampolines = Trampolines::allocate_near(self.start)?;
        let patches: Vec<_> = (patches.into_iter())
            .map(|(next_instruction, hook)| (next_instruction, trampolines.add_jump(hook)))
            .collect();
        trampolines.make_executable()?;
        self.set_writable(true)?;
        for (next_instruction, trampoline) in patches {
            let displacement = trampoline.wrapping_sub(next_instruction) as i32;
            // SAFETY: the branch is writable, and the trampoline is within reach of it.
            unsafe { replace_displacement(next_instruction - BRANCH_LEN, displacement) };
        }
        self.set_writable(false)
    }

    /// It stays executable, because other threads are running it.
    fn set_writable(&self, is_writable: bool) -> io::Result<()> {
        let mut protection = MprotectFlags::READ | MprotectFlags::EXEC;
        protection.set(MprotectFlags::WRITE, is_writable);
        let offset = self.start % rustix::param::page_size();
        let first_page = std::ptr::with_exposed_provenance_mut(self.start - offset);
        // SAFETY: the pages are this segment's, and keep their original permissions.
        Ok(unsafe { mprotect(first_page, offset + self.len, protection) }?)
    }
}

/// Changes the target of a branch that other threads may be running.
///
/// A store is atomic only within a cache line. If the displacement crosses one, the branch is first
/// replaced by a jump to itself, which holds those threads until the rest has been written.
///
/// # Safety
/// `branch` is the address of a writable `call` or `jmp` with a 32-bit displacement.
unsafe fn replace_displacement(branch: usize, displacement: i32) {
    const CACHE_LINE_SIZE: usize = 64;
    const JUMP_TO_SELF: [u8; 2] = [0xEB, 0xFE];
    let code: *mut u8 = std::ptr::with_exposed_provenance_mut(branch);
    // SAFETY: all five bytes are writable. The stores that threads can observe are within one line:
    // if the displacement crosses a boundary, the opcode and the byte after it lie before that.
    unsafe {
        if (branch + 1) / CACHE_LINE_SIZE == (branch + BRANCH_LEN - 1) / CACHE_LINE_SIZE {
            return code.add(1).cast::<i32>().write_unaligned(displacement);
        }
        let (opcode, [first, rest @ ..]) = (code.read(), displacement.to_le_bytes());
        code.cast::<u16>()
            .write_unaligned(u16::from_le_bytes(JUMP_TO_SELF));
        fence(SeqCst);
        code.add(2).cast::<[u8; 3]>().write(rest);
        fence(SeqCst);
        code.cast::<u16>()
            .write_unaligned(u16::from_le_bytes([opcode, first]));
    }
}

/// A page of absolute jumps. This library may be further from libc than a displacement reaches.
struct Trampolines {
    page: &'static mut [u8],
    targets: Vec<usize>,
}

impl Trampolines {
    /// `jmp *0(%rip)`, which the target's address follows.
    const JUMP: [u8; 6] = [0xFF, 0x25, 0, 0, 0, 0];
    const STRIDE: usize = 16;
    const PAGE_SIZE: usize = 4096;

    /// Maps a free page within 1 GiB of `address`.
    fn allocate_near(address: usize) -> io::Result<Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        let (protection, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE,
        );
        let distances = (1..1024).flat_map(|mebibytes: isize| [-mebibytes << 20, mebibytes << 20]);
        let page = distances
            .filter_map(|distance| {
                (address - address % Self::PAGE_SIZE).checked_add_signed(distance)
            })
            .find_map(|candidate| {
                let candidate = std::ptr::without_provenance_mut(candidate);
                // SAFETY: with `FIXED_NOREPLACE`, no mapping is replaced.
                let page = unsafe { mmap_anonymous(candidate, Self::PAGE_SIZE, protection, flags) };
                page.ok().filter(|page| *page == candidate)
            })
            .ok_or_else(|| io::Error::other("no free page near libc"))?;
        Ok(Self {
            // SAFETY: the page has just been mapped, and is never unmapped.
            page: unsafe { std::slice::from_raw_parts_mut(page.cast(), Self::PAGE_SIZE) },
            targets: Vec::new(),
        })
    }

    /// Returns the address of a jump to `target`.
    fn add_jump(&mut self, target: usize) -> usize {
        let index = self
            .targets
            .iter()
            .position(|&known| known == target)
            .unwrap_or_else(|| {
                self.targets.push(target);
                self.targets.len() - 1
            });
        let code = [&Self::JUMP[..], &target.to_le_bytes()].concat();
        let slot = &mut self.page[index * Self::STRIDE..][..code.len()];
        slot.copy_from_slice(&code);
        slot.as_ptr().addr()
    }

    fn make_executable(self) -> io::Result<()> {
        let protection = MprotectFlags::READ | MprotectFlags::EXEC;
        // SAFETY: this consumes the only reference to the page.
        Ok(unsafe { mprotect(self.page.as_mut_ptr().cast(), Self::PAGE_SIZE, protection) }?)
    }
}
