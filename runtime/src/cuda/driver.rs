//! The calls into NVIDIA's driver. Addresses and ranges have been checked by the caller.
#![allow(unsafe_code, reason = "cudarc's safe layer cannot launch a kernel that it does not know")]

use std::{
    ffi::{CStr, c_void},
    ptr,
};

use cudarc::driver::{DriverError, result, sys};
use gpumart_protocol::Label;

use super::{CudaError, CudaResult, CudaStatus, no_device};

/// The keys of `cuLaunchKernel`'s `extra`, which `cuda.h` defines as macros.
const PARAM_END: usize = 0;
const PARAM_BUFFER_POINTER: usize = 1;
const PARAM_BUFFER_SIZE: usize = 2;
const JIT_LOG_BYTES: usize = 2048;

/// The grid and the block in three dimensions each, and the bytes of shared memory.
pub(super) type LaunchDims = [u32; 7];

/// A card's primary context, which lives as long as the process.
#[derive(Clone, Copy)]
pub(super) struct CudaCard(sys::CUcontext);

/// A kernel, whose module is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct Function(sys::CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaCard {}
// SAFETY: as above.
unsafe impl Send for Function {}

impl From<DriverError> for CudaError {
    fn from(error: DriverError) -> Self {
        let words = error.error_string().unwrap_or_default().to_string_lossy();
        Self(CudaStatus::Driver, format!("{words} ({:?}, error {})", error.0, error.0 as u32))
    }
}

/// Finds each card or slice by its UUID, since the driver's order is not NVML's.
pub(super) fn open(uuids: &[Label]) -> CudaResult<Vec<CudaCard>> {
    // SAFETY: this loads the driver's library, without which any other call would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(no_device("this host has no libcuda"));
    }
    result::init().map_err(|error| no_device(&CudaError::from(error).1))?;
    let mut found = Vec::new();
    for ordinal in 0..result::device::get_count()? {
        let (device, mut uuid) = (result::device::get(ordinal)?, sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the device is the driver's own, and the place is a `CUuuid`.
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.result()?;
        let digits: String = uuid.bytes.iter().map(|byte| format!("{:02x}", *byte as u8)).collect();
        found.push((digits, device));
    }
    let card = |uuid: &Label| {
        let digits = uuid.trim_start_matches("GPU-").trim_start_matches("MIG-").replace('-', "");
        let missing = || no_device(&format!("the driver does not list {uuid}"));
        let (_, device) = found.iter().find(|(theirs, _)| *theirs == digits).ok_or_else(missing)?;
        // SAFETY: the device is the driver's own.
        Ok(CudaCard(unsafe { result::primary_ctx::retain(*device) }?))
    };
    uuids.iter().map(card).collect()
}

impl CudaCard {
    pub(super) fn enter(self) -> CudaResult<()> {
        // SAFETY: the context is never released.
        Ok(unsafe { result::ctx::set_current(self.0) }?)
    }

    /// The memory is zeroed, since it may hold an earlier lease's data.
    pub(super) fn alloc(self, bytes: u64) -> CudaResult<u64> {
        self.enter()?;
        // SAFETY: just the memory that was allocated is set.
        unsafe {
            let address = result::malloc_sync(bytes as usize)?;
            result::memset_d8_sync(address, 0, bytes as usize)?;
            Ok(address)
        }
    }

    pub(super) fn free(self, address: u64) -> CudaResult<()> {
        self.enter()?;
        // SAFETY: the caller has forgotten the address, so it is freed once.
        Ok(unsafe { result::free_sync(address) }?)
    }

    pub(super) fn write(self, address: u64, from: &[u8]) -> CudaResult<()> {
        self.enter()?;
        // SAFETY: the range lies within a live buffer.
        Ok(unsafe { result::memcpy_htod_sync(address, from) }?)
    }

    pub(super) fn read(self, address: u64, to: &mut [u8]) -> CudaResult<()> {
        self.enter()?;
        // SAFETY: the range lies within a live buffer.
        Ok(unsafe { result::memcpy_dtoh_sync(to, address) }?)
    }

    pub(super) fn load(self, ptx: &CStr, name: &CStr) -> CudaResult<Function> {
        use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
        self.enter()?;
        let (mut module, mut log) = (ptr::null_mut(), [0u8; JIT_LOG_BYTES]);
        let mut keys = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), JIT_LOG_BYTES as *mut c_void];
        let (keys, values) = (keys.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the image is a C string, and the log is as long as its option says.
        let loaded =
            unsafe { sys::cuModuleLoadDataEx(&mut module, ptx.as_ptr().cast(), 2, keys, values) };
        loaded.result().map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            CudaError(CudaStatus::Driver, format!("{}: {}", CudaError::from(error).1, log.trim()))
        })?;
        // SAFETY: the module was just loaded, and is unloaded only if nothing refers to it.
        unsafe {
            let function = result::module::get_function(module, name.to_owned());
            Ok(Function(function.inspect_err(|_| _ = result::module::unload(module))?))
        }
    }

    /// Passes the arguments as one buffer with its length. Given a list of pointers, the driver
    /// would read as many as the guest's PTX declares.
    pub(super) fn launch(
        self,
        function: Function,
        shape: LaunchDims,
        packed: &mut [u8],
    ) -> CudaResult<()> {
        self.enter()?;
        let ([gx, gy, gz, bx, by, bz, shared], mut length) = (shape, packed.len());
        let mut extra = [
            PARAM_BUFFER_POINTER as *mut c_void,
            packed.as_mut_ptr().cast(),
            PARAM_BUFFER_SIZE as *mut c_void,
            (&raw mut length).cast(),
            PARAM_END as *mut c_void,
        ];
        let extra = if packed.is_empty() { ptr::null_mut() } else { extra.as_mut_ptr() };
        let (stream, list) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the driver copies the arguments before it returns. What the kernel then does is
        // why the whole process is confined.
        let launched = unsafe {
            sys::cuLaunchKernel(function.0, gx, gy, gz, bx, by, bz, shared, stream, list, extra)
        };
        Ok(launched.result()?)
    }

    pub(super) fn wait(self) -> CudaResult<()> {
        self.enter()?;
        Ok(result::ctx::synchronize()?)
    }
}
