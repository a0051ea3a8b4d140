//! The interfaces of the sanitizers and of valgrind, for a program that runs under one of them.

pub mod leak_sanitizer;
pub mod thread_sanitizer;
pub mod valgrind;
