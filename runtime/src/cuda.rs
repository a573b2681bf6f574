//! The CUDA interface of WASI jobs, which `include/gpumart_cuda.h` declares: its handles, its
//! checks and its quotas. A guest never sees or gives a pointer of the host's.

mod blas;
mod driver;
mod imports;
mod prover;

use std::{collections::BTreeMap, ffi::CString};

use gpumart_protocol::{Label, MIB};

pub use self::blas::has_cublas;
use self::driver::{CudaCard, Function, LaunchDims};
pub(super) use self::{imports::add_to_linker, prover::Gpu};
use crate::{config::RuntimeConfig, job::Hardware};

const MAX_BUFFERS: usize = 4096;
const MAX_KERNELS: usize = 256;
const MAX_PTX_BYTES: usize = 16 << 20;
const MAX_ALL_PTX_BYTES: usize = 64 << 20;
const MAX_ARGUMENTS: usize = 64;

/// The status codes in `gpumart_cuda.h`.
#[derive(Debug, Clone, Copy)]
enum CudaStatus {
    NoDevice = 1,
    Invalid = 2,
    Quota = 3,
    Driver = 4,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{1}")]
struct CudaError(CudaStatus, String);

fn invalid(why: impl Into<String>) -> CudaError {
    CudaError(CudaStatus::Invalid, why.into())
}

fn no_device(why: &str) -> CudaError {
    CudaError(CudaStatus::NoDevice, format!("there is no CUDA device: {why}"))
}

type CudaResult<T> = Result<T, CudaError>;

fn require(holds: bool, status: CudaStatus, why: impl FnOnce() -> String) -> CudaResult<()> {
    if holds { Ok(()) } else { Err(CudaError(status, why())) }
}

/// Starts CUDA on each device, and checks a round trip of a few bytes through its memory.
pub(super) fn check(devices: &[Label]) -> anyhow::Result<()> {
    const SENT: &[u8; 8] = b"gpumart!";
    for card in driver::open(devices)? {
        let (address, mut back) = (card.alloc(SENT.len() as u64)?, [0; SENT.len()]);
        card.write(address, SENT).and_then(|()| card.read(address, &mut back))?;
        anyhow::ensure!(back == *SENT, "the card's memory returned different bytes");
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Buffer {
    device: u32,
    address: u64,
    bytes: u64,
}

type Argument = (u32, u64);

#[derive(Default)]
pub(super) struct Cuda {
    leased: Vec<Label>,
    /// The opened cards, once a call has needed the driver, or why the lease can have none.
    cards: Option<CudaResult<Vec<CudaCard>>>,
    vram_bytes: u64,
    buffers: BTreeMap<u32, Buffer>,
    kernels: BTreeMap<u32, (u32, Function)>,
    last_handle: u32,
    ptx_bytes: usize,
    last_failure: String,
}

impl Cuda {
    pub(super) fn new(hardware: &Hardware, config: &RuntimeConfig, is_confined: bool) -> Self {
        let is_whole = hardware.devices.iter().all(|it| config.cards.contains_key(it));
        let obstacle = if hardware.is_simulated() {
            Some("this lease's card is simulated")
        } else if hardware.instance.is_none() && (hardware.devices.is_empty() || !is_whole) {
            Some("no MIG instance was created for this lease")
        } else {
            (!is_confined).then_some("this host's kernel cannot confine the worker")
        };
        let cards = obstacle.map(|why| Err(no_device(why)));
        let vram_bytes = hardware.vram_mib * MIB;
        Self { leased: hardware.cuda_devices(), cards, vram_bytes, ..Self::default() }
    }

    fn cards(&mut self) -> CudaResult<&[CudaCard]> {
        let open = || driver::open(&self.leased);
        self.cards.get_or_insert_with(open).as_deref().map_err(Clone::clone)
    }

    fn card(&mut self, device: u32) -> CudaResult<CudaCard> {
        let cards = self.cards()?;
        let missing = || format!("there is no device {device}: the lease has {}", cards.len());
        cards.get(device as usize).copied().ok_or_else(|| invalid(missing()))
    }

    /// Handles are never reused, so that a stale one cannot name another buffer.
    fn new_handle(&mut self) -> CudaResult<u32> {
        require(self.last_handle < u32::MAX, CudaStatus::Quota, || "no handles are left".into())?;
        self.last_handle += 1;
        Ok(self.last_handle)
    }

    fn buffer(&mut self, handle: u64) -> CudaResult<Buffer> {
        self.cards()?;
        let buffer = u32::try_from(handle).ok().and_then(|handle| self.buffers.get(&handle));
        buffer.copied().ok_or_else(|| invalid(format!("there is no buffer {handle}")))
    }

    fn range(&mut self, handle: u32, offset: u64, bytes: usize) -> CudaResult<(CudaCard, u64)> {
        let buffer = self.buffer(handle.into())?;
        let fits = offset.checked_add(bytes as u64).is_some_and(|end| end <= buffer.bytes);
        require(fits, CudaStatus::Invalid, || {
            format!("{bytes} bytes at {offset} pass the end of a buffer of {}", buffer.bytes)
        })?;
        Ok((self.card(buffer.device)?, buffer.address + offset))
    }

    fn alloc(&mut self, device: u32, bytes: u64) -> CudaResult<u32> {
        let card = self.card(device)?;
        require(bytes > 0, CudaStatus::Invalid, || "a buffer cannot be empty".into())?;
        require(self.buffers.len() < MAX_BUFFERS, CudaStatus::Quota, || {
            format!("a job has at most {MAX_BUFFERS} buffers")
        })?;
        let held = self.buffers.values().filter(|it| it.device == device).map(|it| it.bytes);
        let left = self.vram_bytes - held.sum::<u64>();
        require(bytes <= left, CudaStatus::Quota, || {
            format!("{bytes} bytes are more than the {left} that the lease has left on the device")
        })?;
        let handle = self.new_handle()?;
        self.buffers.insert(handle, Buffer { device, address: card.alloc(bytes)?, bytes });
        Ok(handle)
    }

    fn free(&mut self, handle: u32) -> CudaResult<()> {
        let (card, address) = self.range(handle, 0, 0)?;
        self.buffers.remove(&handle);
        card.free(address)
    }

    fn load(&mut self, device: u32, ptx: &[u8], name: &[u8]) -> CudaResult<u32> {
        let card = self.card(device)?;
        require(self.kernels.len() < MAX_KERNELS, CudaStatus::Quota, || {
            format!("a job has at most {MAX_KERNELS} kernels")
        })?;
        let total = self.ptx_bytes + ptx.len();
        let fits = ptx.len() <= MAX_PTX_BYTES && total <= MAX_ALL_PTX_BYTES;
        require(fits, CudaStatus::Quota, || {
            format!(
                "PTX is limited to {MAX_PTX_BYTES} bytes at once, and {MAX_ALL_PTX_BYTES} in all"
            )
        })?;
        // The driver takes no length, and would trust the one inside a binary module.
        let text = |bytes: &[u8]| {
            let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
            let is_text = str::from_utf8(bytes).is_ok() && bytes.iter().all(is_text);
            let text = CString::new(bytes).ok().filter(|_| is_text);
            text.ok_or_else(|| invalid("PTX and kernel names must be text"))
        };
        let (function, handle) = (card.load(&text(ptx)?, &text(name)?)?, self.new_handle()?);
        self.ptx_bytes = total;
        self.kernels.insert(handle, (device, function));
        Ok(handle)
    }

    fn launch(&mut self, kernel: u32, shape: LaunchDims, arguments: &[Argument]) -> CudaResult<()> {
        self.cards()?;
        let missing = || invalid(format!("there is no kernel {kernel}"));
        let (device, function) = *self.kernels.get(&kernel).ok_or_else(missing)?;
        let mut packed = Vec::new();
        for &(kind, value) in arguments {
            let bytes = match kind {
                1 => {
                    let buffer = self.buffer(value)?;
                    require(buffer.device == device, CudaStatus::Invalid, || {
                        format!("buffer {value} is on another device than kernel {kernel}")
                    })?;
                    buffer.address.to_le_bytes().to_vec()
                }
                2 => (value as u32).to_le_bytes().to_vec(),
                3 => value.to_le_bytes().to_vec(),
                _ => return Err(invalid(format!("unknown argument kind {kind}"))),
            };
            packed.resize(packed.len().next_multiple_of(bytes.len()), 0);
            packed.extend(bytes);
        }
        self.card(device)?.launch(function, shape, &mut packed)
    }
}
