//! The synchronization primitives of the rings. This crate's unit tests are loom models, so they
//! get loom's. Integration tests and other crates get those of `std`.

#[cfg(not(test))]
pub(crate) use std::sync::{
    OnceLock,
    atomic::{AtomicU64, fence},
};

#[cfg(test)]
pub(crate) use {
    loom::sync::atomic::{AtomicU64, fence},
    once_lock::OnceLock,
};

#[cfg(test)]
mod once_lock {
    use std::sync::atomic::Ordering::{Acquire, Release};

    use loom::sync::atomic::AtomicBool;

    /// `std::sync::OnceLock`, with a flag that makes its acquire and release ordering visible to loom.
    pub(crate) struct OnceLock<T>(std::sync::OnceLock<T>, AtomicBool);

    impl<T> OnceLock<T> {
        pub(crate) fn new() -> Self {
            Self(std::sync::OnceLock::new(), AtomicBool::new(false))
        }

        pub(crate) fn set(&self, value: T) -> Result<(), T> {
            self.0.set(value).inspect(|()| self.1.store(true, Release))
        }

        pub(crate) fn get(&self) -> Option<&T> {
            self.1.load(Acquire).then(|| self.0.get())?
        }
    }
}
