//! Valgrind's client requests. Memcheck does not see the stores that another process makes.

/// Memcheck's leak check reads every page of the sparse queue heap, which would otherwise have 8 GiB.
pub const MAX_QUEUE_MEMORY: usize = 128 << 20;

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: usize = 0x4D43_000B;

/// Returns 0 without valgrind.
fn make_request(request: usize, first: usize, second: usize) -> usize {
    let (arguments, mut result) = ([request, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to 128 bits, so on a real CPU the sequence changes only the flags.
    // Valgrind recognizes it, and reads the six words of `arguments`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(),
            inout("rdx") result,
            options(nostack),
        );
    }
    result
}

pub fn is_running() -> bool {
    make_request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

/// Makes Memcheck treat `len` bytes at `address` as initialized, unless they have been freed.
pub fn mark_defined(address: usize, len: usize) {
    make_request(MAKE_MEM_DEFINED_IF_ADDRESSABLE, address, len);
}
