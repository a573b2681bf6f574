//! Checks that a file is a WASI program, before anybody pays to run it.

use wasmparser::{ExternalKind, Parser, Payload, Validator, WasmFeatures};

use crate::{Invalid, printable, require};

/// The largest program, as a file.
pub const MAX_BYTES: u64 = 256 << 20;

/// Parsing text takes many times its size in memory.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// The module from which a preview 1 program imports the CUDA interface.
pub const CUDA: &str = "gpumart_cuda";
const CUDA_CALLS: [&str; 9] =
    ["device_count", "alloc", "free", "write", "read", "load", "launch", "wait", "error"];
const PREVIEW_1: &str = "wasi_snapshot_preview1";

/// A valid WASI command, in binary form.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Program {
    /// A preview 1 module.
    Module(Vec<u8>),
    /// A preview 2 component.
    Component(Vec<u8>),
}

impl Program {
    /// Reads a module or a component, text or binary, and checks that it is a WASI command.
    pub fn read(file: &[u8]) -> Result<Self, Invalid> {
        require(file.len() as u64 <= MAX_BYTES, || format!("it is over {MAX_BYTES} bytes"))?;
        let is_wasm = wat::Detect::from_bytes(file).is_wasm();
        require(is_wasm, || "it is not WebAssembly, in binary or in text")?;
        require(file.starts_with(b"\0asm") || file.len() <= MAX_TEXT_BYTES, || {
            format!("as text it is over {MAX_TEXT_BYTES} bytes: assemble it first")
        })?;
        let binary = wat::parse_bytes(file).map_err(not_valid)?.into_owned();
        validator().validate_all(&binary).map_err(not_valid)?;
        if Parser::is_component(&binary) {
            check_component(&binary).map(|()| Self::Component(binary))
        } else {
            check_module(&binary).map(|()| Self::Module(binary))
        }
    }

    /// Whether it imports the CUDA interface.
    pub fn calls_cuda(&self) -> bool {
        Parser::new(0).parse_all(self.bytes()).flatten().any(|payload| match payload {
            Payload::ImportSection(imports) => {
                imports.into_imports().flatten().any(|import| import.module == CUDA)
            }
            _ => false,
        })
    }

    /// The binary form.
    pub fn bytes(&self) -> &[u8] {
        let (Self::Module(bytes) | Self::Component(bytes)) = self;
        bytes
    }
}

/// Providers run neither threads nor anything that needs a garbage collector.
fn validator() -> Validator {
    let collected = WasmFeatures::GC | WasmFeatures::GC_TYPES | WasmFeatures::EXCEPTIONS;
    Validator::new_with_features(WasmFeatures::default() - collected - WasmFeatures::THREADS)
}

fn not_valid(error: impl ToString) -> Invalid {
    // Keep the message and its position, and drop the source line that it quotes.
    let error = error.to_string();
    let words = error.lines().take(2).flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    Invalid(format!("it is not valid WebAssembly: {}", printable(&words)))
}

fn foreign_import(name: &str) -> String {
    let name = printable(name);
    format!("it imports `{name}`, and a job can import only WASI and the calls of gpumart_cuda.h")
}

fn check_module(binary: &[u8]) -> Result<(), Invalid> {
    let mut starts = false;
    for payload in Parser::new(0).parse_all(binary) {
        match payload.map_err(not_valid)? {
            Payload::ImportSection(imports) => {
                for import in imports.into_imports() {
                    let import = import.map_err(not_valid)?;
                    let is_cuda = import.module == CUDA && CUDA_CALLS.contains(&import.name);
                    require(import.module == PREVIEW_1 || is_cuda, || {
                        foreign_import(&format!("{}.{}", import.module, import.name))
                    })?;
                }
            }
            Payload::ExportSection(exports) => {
                let mut exports = exports.into_iter().flatten();
                starts = exports.any(|e| e.name == "_start" && e.kind == ExternalKind::Func);
            }
            _ => {}
        }
    }
    require(starts, || "it exports no `_start`, so it is not a WASI command")
}

fn check_component(binary: &[u8]) -> Result<(), Invalid> {
    // Only the outermost component's imports and exports face the host.
    let (mut depth, mut runs) = (0u32, false);
    for payload in Parser::new(0).parse_all(binary) {
        match payload.map_err(not_valid)? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(imports) if depth == 1 => {
                for name in imports.into_iter().flatten().map(|import| import.name.name) {
                    let interfaces = ["cli", "clocks", "filesystem", "io", "random", "sockets"];
                    let known =
                        interfaces.iter().any(|of| name.starts_with(&format!("wasi:{of}/")));
                    require(known && name.contains("@0.2."), || foreign_import(name))?;
                }
            }
            Payload::ComponentExportSection(exports) if depth == 1 => {
                let mut exports = exports.into_iter().flatten();
                runs |= exports.any(|export| export.name.name.starts_with("wasi:cli/run@0.2."));
            }
            _ => {}
        }
    }
    require(runs, || "it exports no `wasi:cli/run` 0.2, so it is not a WASI command")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_binary_read_alike() {
        let text = Program::read(br#"(module (func (export "_start")))"#).unwrap();
        assert!(matches!(text, Program::Module(_)));
        assert_eq!(Program::read(text.bytes()).unwrap(), text);
    }

    #[test]
    fn says_why_a_file_cannot_run() {
        for (file, why) in [
            (&b""[..], "not WebAssembly"),
            (b"#!/bin/sh\necho hi\n", "not WebAssembly"),
            (b"\x7fELF\x02\x01", "not WebAssembly"),
            (b"\0asm\x01\0\0\0\x01\x7f", "not valid WebAssembly"),
            (b"(module (func (export \"_start\") i32.add))", "not valid WebAssembly"),
            (b"(module)", "no `_start`"),
            (b"(module (import \"env\" \"f\" (func)))", "imports `env.f`"),
            (b"(component)", "no `wasi:cli/run`"),
            (b"(component (import \"a:b/c\" (instance)))", "imports `a:b/c`"),
        ] {
            let error = Program::read(file).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }
}
