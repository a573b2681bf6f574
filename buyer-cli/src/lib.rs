//! The buyer's [`commands`]: their flags, what they show on the [`terminal`], and the MCP server.
//!
//! Each is a thin user of `gpumart-buyer`. It turns flags into a call, and events into text.

pub mod commands;
mod context;
mod interrupt;
pub mod terminal;
