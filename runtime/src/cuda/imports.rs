//! Binds the CUDA interface to wasm imports, which take numbers and pointers into guest memory.

use gpumart_protocol::program::CUDA;
use wasmtime::{Caller, Extern, Linker};

use super::{Cuda, CudaError, CudaResult, CudaStatus, LaunchDims, MAX_ARGUMENTS, invalid, require};

const SHAPE_BYTES: u32 = 28;
const ARGUMENT_BYTES: u32 = 16;

struct WasmMemory<'a>(&'a mut [u8]);

impl WasmMemory<'_> {
    fn at(&mut self, pointer: u32, bytes: u32) -> CudaResult<&mut [u8]> {
        let outside = || format!("{bytes} bytes at {pointer} are outside the program's memory");
        let range = self.0.get_mut(pointer as usize..pointer as usize + bytes as usize);
        range.ok_or_else(|| invalid(outside()))
    }

    fn words(&mut self, pointer: u32, bytes: u32) -> CudaResult<Vec<u32>> {
        Ok(self.at(pointer, bytes)?.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// The pointer is checked before `make` runs, so that no handle is created and then lost.
    fn put(&mut self, pointer: u32, make: impl FnOnce() -> CudaResult<u32>) -> CudaResult<()> {
        self.at(pointer, 4)?.copy_from_slice(&make()?.to_le_bytes());
        Ok(())
    }
}

fn parts<'a, T: 'static>(
    caller: &'a mut Caller<'_, T>,
    cuda: fn(&mut T) -> &mut Cuda,
) -> (&'a mut Cuda, WasmMemory<'a>) {
    let (memory, guest) = match caller.get_export("memory") {
        Some(Extern::Memory(memory)) => memory.data_and_store_mut(caller),
        _ => (&mut [][..], caller.data_mut()),
    };
    (cuda(guest), WasmMemory(memory))
}

pub(crate) fn add_to_linker<T: 'static>(
    linker: &mut Linker<T>,
    get: fn(&mut T) -> &mut Cuda,
) -> wasmtime::Result<()> {
    /// Defines an import that returns a status code and saves the message of a failure.
    macro_rules! import {
        ($name:literal, |$cuda:ident, $memory:pat_param, $($arg:ident: $type:ty),*| $body:expr) => {
            linker.func_wrap(CUDA, $name, move |mut caller: Caller<'_, T>, $($arg: $type),*| {
                let (cuda, memory) = parts(&mut caller, get);
                let call = |$cuda: &mut Cuda, $memory: WasmMemory<'_>| -> CudaResult<()> { $body };
                call(cuda, memory).err().map_or(0, |CudaError(status, why)| {
                    cuda.last_failure = why;
                    status as i32
                })
            })?;
        };
    }
    import!("device_count", |cuda, mut memory, count: u32| {
        memory.put(count, || Ok(0))?;
        memory.put(count, || Ok(cuda.cards()?.len() as u32))
    });
    import!("alloc", |cuda, mut memory, device: u32, bytes: u64, buffer: u32| {
        memory.put(buffer, || cuda.alloc(device, bytes))
    });
    import!("free", |cuda, _, buffer: u32| cuda.free(buffer));
    import!("write", |cuda, mut memory, buffer: u32, offset: u64, from: u32, bytes: u32| {
        let (card, address) = cuda.range(buffer, offset, bytes as usize)?;
        card.write(address, memory.at(from, bytes)?)
    });
    import!("read", |cuda, mut memory, buffer: u32, offset: u64, to: u32, bytes: u32| {
        let (card, address) = cuda.range(buffer, offset, bytes as usize)?;
        card.read(address, memory.at(to, bytes)?)
    });
    import!("load", |cuda,
                     mut memory,
                     device: u32,
                     ptx: u32,
                     bytes: u32,
                     name: u32,
                     length: u32,
                     kernel: u32| {
        memory.at(kernel, 4)?;
        require(length <= 4096, CudaStatus::Invalid, || "the kernel's name is too long".into())?;
        let name = memory.at(name, length)?.to_vec();
        let handle = cuda.load(device, memory.at(ptx, bytes)?, &name)?;
        memory.put(kernel, || Ok(handle))
    });
    import!("launch", |cuda, mut memory, kernel: u32, shape: u32, arguments: u32, count: u32| {
        require(count as usize <= MAX_ARGUMENTS, CudaStatus::Quota, || {
            format!("a kernel has at most {MAX_ARGUMENTS} arguments")
        })?;
        let shape = memory.words(shape, SHAPE_BYTES)?;
        let shape: LaunchDims = std::array::from_fn(|index| shape[index]);
        let words = memory.words(arguments, count * ARGUMENT_BYTES)?;
        let argument =
            |&[kind, _, low, high]: &[u32; 4]| (kind, u64::from(high) << 32 | u64::from(low));
        cuda.launch(kernel, shape, &words.as_chunks().0.iter().map(argument).collect::<Vec<_>>())
    });
    import!("wait", |cuda, _, device: u32| cuda.card(device)?.wait());

    linker.func_wrap(CUDA, "error", move |mut caller: Caller<'_, T>, to: u32, capacity: u32| {
        let (cuda, mut memory) = parts(&mut caller, get);
        let (Ok(to), Some(room)) = (memory.at(to, capacity), capacity.checked_sub(1)) else {
            return 0;
        };
        let length = cuda.last_failure.floor_char_boundary(room as usize);
        to[..length].copy_from_slice(&cuda.last_failure.as_bytes()[..length]);
        to[length] = 0;
        length as i32
    })?;
    Ok(())
}
