//! The buyer's command line: flags, terminal output and the MCP server, over `gpumart-buyer`.
//!
//! Each of the [`commands`] turns flags into a library call, and prints through [`terminal`].
//! `context` holds the global flags, and `interrupt` lets a lease settle after Ctrl-C.

pub mod commands;
mod context;
mod interrupt;
pub mod terminal;
