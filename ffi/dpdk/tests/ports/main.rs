//! Transfers frames over every kind of port that needs no hardware.

mod in_process;
mod kernel;
mod memif;
mod support;
mod vdev;
