//! Exports NVML's C functions. A handle packs an instance's serial above a card's index.
#![allow(non_snake_case, unsafe_code, reason = "these are NVML's C functions")]

use std::{
    ffi::{CStr, OsStr, c_char, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::LazyLock,
};

use crate::{Card, Driver, Instance, Machine, NvmlStatus, machine::NvmlResult};

/// Defines C functions whose bodies receive the [`Machine`] and return an [`NvmlResult`].
macro_rules! calls {
    ($(fn $name:ident($machine:pat_param $(, $argument:tt: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            super::enter(stringify!($name), |$machine| $body)
        }
    )*};
}

mod cards;
mod mig;
mod telemetry;

/// The driver installed in the same folder as this copy of the library.
static DRIVER: LazyLock<Driver> = LazyLock::new(|| {
    // SAFETY: the struct holds only pointers, and `dladdr` sets its file name to a C string.
    let own_path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        assert!(libc::dladdr(write_text as *const c_void, &mut info) != 0);
        CStr::from_ptr(info.dli_fname)
    };
    Driver(Path::new(OsStr::from_bytes(own_path.to_bytes())).with_file_name(""))
});

fn enter(name: &str, call: impl FnOnce(&mut Machine) -> NvmlResult) -> u32 {
    let answer = DRIVER.with(|machine| {
        if let Some(at) = machine.refusals.iter().position(|(part, _)| name.contains(part)) {
            return Err(machine.refusals.remove(at).1);
        }
        let left = machine.calls_left;
        machine.calls_left = left.map(|left| (left - 1).max(-1));
        match left {
            Some(..0) => Err(NvmlStatus::Unknown),
            Some(0) => call(machine).and(Err(NvmlStatus::Unknown)),
            _ => call(machine),
        }
    });
    answer.unwrap_or(Err(NvmlStatus::Unknown)).map_or_else(|status| status as u32, |()| 0)
}

/// A card, or a GPU instance with its compute instance and its MIG device.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(usize);

impl Handle {
    fn new(card: usize, serial: u64) -> Self {
        Self((serial as usize) << 8 | (card + 1))
    }

    fn index(self) -> usize {
        (self.0 & 0xff).wrapping_sub(1)
    }

    fn serial(self) -> u64 {
        (self.0 >> 8) as u64
    }

    fn card(self, machine: &mut Machine) -> NvmlResult<&mut Card> {
        let card = machine.cards.get_mut(self.index()).ok_or(NvmlStatus::InvalidArgument)?;
        if card.lost { Err(NvmlStatus::GpuIsLost) } else { Ok(card) }
    }

    fn instance(self, machine: &mut Machine) -> NvmlResult<&mut Instance> {
        let mut instances = self.card(machine)?.instances.iter_mut();
        instances.find(|it| it.serial == self.serial()).ok_or(NvmlStatus::InvalidArgument)
    }
}

fn set<T>(to: &mut T, value: T) -> NvmlResult {
    *to = value;
    Ok(())
}

/// Checks a struct's `version` field, which NVML builds from its size and a version number.
fn check_version<T>(stated: u32, number: u32) -> NvmlResult {
    let expected = size_of::<T>() as u32 | number << 24;
    if stated == expected { Ok(()) } else { Err(NvmlStatus::VersionMismatch) }
}

fn write_text(to: *mut c_char, room: u32, text: &str) -> NvmlResult {
    write_all(to.cast(), room, &[text.as_bytes(), &[0]].concat())
}

fn write_all<T: Copy>(to: *mut T, room: u32, items: &[T]) -> NvmlResult {
    if items.len() > room as usize {
        return Err(NvmlStatus::InsufficientSize);
    }
    if !to.is_null() {
        // SAFETY: the caller has given a buffer with that much room.
        unsafe { to.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    }
    Ok(())
}
