//! All calls into NVML: `mig` instances, `events`, `telemetry` and signed reports.
//! None of them changes a card's mode or settings.
#![allow(unsafe_code, reason = "nvml-wrapper has nothing for instances, and drops their ids")]

mod detect;
mod events;
pub(super) mod mig;
mod telemetry;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::anyhow;
use gpumart_protocol::{B256, Label, api::SignedReport};
use nvml_wrapper::Nvml;
pub(crate) use nvml_wrapper::{Device, error::NvmlError};
use nvml_wrapper_sys::bindings::nvmlDevice_t;

pub(crate) use self::{
    events::{Xid, XidEvents},
    mig::GpuInstance,
    telemetry::{Sample, other_use, read},
};

pub(crate) const NO_RIGHTS: &str = "it takes root, or the driver's mig/config capability";

/// Calls a function that nvml-wrapper has loaded but does not wrap. The caller says why it is safe.
macro_rules! raw {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {
        nvml_wrapper::error::nvml_sym($nvml.lib().$function.as_ref())
            .and_then(|function| nvml_wrapper::error::nvml_try(function($($argument),*)))
    };
}
use raw;

#[derive(Debug, Clone, Copy)]
pub(super) struct RawDevice(nvmlDevice_t);

// SAFETY: NVML's handles may be used from any thread.
unsafe impl Send for RawDevice {}
// SAFETY: as above.
unsafe impl Sync for RawDevice {}

/// The NVIDIA driver.
#[derive(Debug)]
pub(crate) struct Driver {
    pub(crate) nvml: Nvml,
    /// The root of its `/proc` and `/dev` files. This is `/` except for a fake driver.
    pub(crate) root: PathBuf,
    /// Each card's handle, by UUID. NVML's own lookup fails for every card once any card is lost.
    handles: BTreeMap<Label, RawDevice>,
}

impl Driver {
    pub(crate) fn load() -> anyhow::Result<Self> {
        Self::load_from(Path::new("libnvidia-ml.so.1"), super::driver_root())
    }

    pub(crate) fn load_from(library: &Path, root: PathBuf) -> anyhow::Result<Self> {
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init();
        let nvml = nvml
            .map_err(|error| anyhow!("cannot load NVML, the NVIDIA driver's library: {error}"))?;
        Ok(Self { nvml, root, handles: BTreeMap::new() })
    }

    pub(crate) fn device(&self, uuid: &Label) -> Result<Device<'_>, NvmlError> {
        let RawDevice(handle) = self.handles.get(uuid).ok_or(NvmlError::NotFound)?;
        // SAFETY: this very `nvml` gave the handle, which holds until that is shut down.
        Ok(unsafe { Device::new(*handle, &self.nvml) })
    }

    /// Has a card in confidential-compute mode sign a report.
    pub(crate) fn report(&self, uuid: &Label, nonce: B256) -> Result<SignedReport, NvmlError> {
        let device = self.device(uuid)?;
        let chain = device.confidential_compute_gpu_certificate()?.attestation_cert_chain;
        let signed = device.confidential_compute_gpu_attestation_report(nonce.0)?;
        let chain = String::from_utf8_lossy(&chain).into_owned();
        Ok(SignedReport { report: signed.attestation_report, chain })
    }
}

/// Describes an error. nvml-wrapper has no variant for code 23, "insufficient resources".
pub(crate) fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::UnexpectedVariant(23) => "the card has no room for it".to_owned(),
        NvmlError::NoPermission => NO_RIGHTS.to_owned(),
        other => other.to_string(),
    }
}
