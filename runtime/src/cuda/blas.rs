//! The one call into cuBLAS: an exact product of int8 matrices.
#![allow(unsafe_code, reason = "cudarc's safe layer has no product of integers")]

use std::{
    ffi::{c_int, c_void},
    path::Path,
    ptr,
    sync::LazyLock,
};

use anyhow::{Context, ensure};
use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cudaDataType_t,
};
use libloading::Library;

use super::driver::CudaCard;

/// We load cuBLAS ourselves, because cudarc finds no version newer than it was built for.
const NAMES: [&str; 4] = ["libcublas.so", "libcublas.so.13", "libcublas.so.12", "libcublas.so.11"];
/// The loader's own path, and where CUDA's toolkit installs.
const FOLDERS: [&str; 2] = ["", "/usr/local/cuda/lib64"];

type Create = unsafe extern "C" fn(*mut cublasHandle_t) -> c_int;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int,
    *const c_void,
    *const c_void, cudaDataType_t, c_int,
    *const c_void, cudaDataType_t, c_int,
    *const c_void,
    *mut c_void, cudaDataType_t, c_int,
    cublasComputeType_t, cublasGemmAlgo_t,
) -> c_int;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    let mut paths =
        FOLDERS.iter().flat_map(|folder| NAMES.map(|name| Path::new(folder).join(name)));
    // SAFETY: this only loads NVIDIA's library.
    paths.find_map(|path| unsafe { Library::new(path) }.ok())
});

pub(super) struct Blas(CudaCard, cublasHandle_t, Gemm);

// SAFETY: a handle may be used from any thread, one at a time.
unsafe impl Send for Blas {}

/// Whether the library can be loaded.
pub fn has_cublas() -> bool {
    LIBRARY.is_some()
}

impl Blas {
    pub(super) fn open(card: CudaCard) -> anyhow::Result<Self> {
        let library =
            LIBRARY.as_ref().context("this host has no libcublas, which a challenge needs")?;
        card.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: these are the types in `cublas_api.h`, and the library is never unloaded.
        let status = unsafe { library.get::<Create>("cublasCreate_v2")?(&mut handle) };
        // SAFETY: as above.
        let gemm = unsafe { *library.get::<Gemm>("cublasGemmEx")? };
        ensure!(status == 0, "cuBLAS does not start: its status is {status}");
        Ok(Self(card, handle, gemm))
    }

    /// Multiplies each of `count` rows by each column of a matrix. Rows and columns are each
    /// `width` contiguous bytes, the only layout that runs on tensor cores.
    pub(super) fn multiply(
        &self,
        rows: u64,
        matrix: u64,
        sums: u64,
        count: u64,
        width: u64,
    ) -> anyhow::Result<()> {
        use cudarc::cublas::sys::{
            cublasComputeType_t::CUBLAS_COMPUTE_32I,
            cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T},
            cudaDataType_t::{CUDA_R_8I, CUDA_R_32I},
        };
        self.0.enter()?;
        let (count, width, one, zero) = (i32::try_from(count)?, i32::try_from(width)?, 1i32, 0i32);
        // SAFETY: the caller's buffers hold that many rows, and the factors have the compute type.
        #[rustfmt::skip]
        let status = unsafe {
            (self.2)(
                self.1, CUBLAS_OP_T, CUBLAS_OP_N, width, count, width,
                (&raw const one).cast(),
                matrix as *const _, CUDA_R_8I, width,
                rows as *const _, CUDA_R_8I, width,
                (&raw const zero).cast(),
                sums as *mut _, CUDA_R_32I, width,
                CUBLAS_COMPUTE_32I, CUBLAS_GEMM_DFALT,
            )
        };
        ensure!(status == 0, "cuBLAS refuses the product: its status is {status}");
        Ok(())
    }
}
