//! A fake `libnvidia-ml`, so that tests run the provider's real NVML code with no GPU.
//!
//! It builds both as a shared library, which exports the C functions in `calls`, and as a Rust
//! library for tests. A test describes a [`Machine`], installs it as a [`Driver`] in a folder, and
//! can change it or inject faults while it is in use. The state is a file next to the library, so
//! processes share it and it outlives them, like a real driver's. A [`Chip`] signs attestations.
//!
//! Calls that change a card's mode or settings are left out, so that any use of one fails. So is
//! look-up by UUID, because a real driver fails it for all cards once any card is lost.

mod calls;
mod chip;
mod driver;
mod machine;
mod smi;

pub use chip::{Chip, ChipIssuer};
pub use driver::Driver;
pub use machine::{Card, Instance, Machine, NvmlStatus, Xid};
