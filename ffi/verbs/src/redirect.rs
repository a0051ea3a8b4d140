//! Interposers that add no stack frame: they select a function and jump to it.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The definition of a function that follows ours in the search order.
pub struct NextFunction {
    pub name: &'static CStr,
    /// Set for a symbol that has no default version.
    version: Option<&'static CStr>,
    address: AtomicPtr<c_void>,
}

impl NextFunction {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("the name does not end with a NUL");
        };
        Self {
            name,
            version: None,
            address: AtomicPtr::new(ptr::null_mut()),
        }
    }

    pub const fn with_version(mut self, version: &'static CStr) -> Self {
        self.version = Some(version);
        self
    }

    /// The first call resolves the address.
    pub fn get_address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            let name = self.name.as_ptr();
            // SAFETY: `name` and `version` are C strings.
            let address = unsafe {
                match self.version {
                    Some(version) => libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr()),
                    None => libc::dlsym(libc::RTLD_NEXT, name),
                }
            };
            self.address.store(address, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// The six integer argument registers of a call.
pub type Arguments = [usize; 6];

/// Exports `$name`. `$choose` takes `&mut Arguments`, which it may change, and returns the function to jump to.
macro_rules! redirect {
    ($name:ident, $choose:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            // The seventh push aligns the stack for the call.
            std::arch::naked_asm!(
                "push rax", "push r9", "push r8", "push rcx", "push rdx", "push rsi", "push rdi",
                "mov rdi, rsp",
                "call {choose}",
                "mov r11, rax",
                "pop rdi", "pop rsi", "pop rdx", "pop rcx", "pop r8", "pop r9", "pop rax",
                "jmp r11",
                choose = sym $choose,
            )
        }
    };
}

pub(crate) use redirect;
