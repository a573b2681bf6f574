//! Sells and buys inference by the token.
//!
//! A tab is one escrow channel that pays for many calls. [`sell`] puts a [`ModelServer`] on the
//! market, and [`buy`] is an OpenAI endpoint that buys from such sellers. Each keeps its tabs in code
//! that has no I/O of its own, so the simulation runs it too. `wire` is what the two tell each other
//! beyond OpenAI's API and x402, and every refusal is a [`CallError`].
//!
//! Prompts and answers are never logged. Neither are the messages of errors, which may quote them.

pub mod buy;
mod error;
pub mod sell;
mod server;
mod tokenizer;
mod wire;

pub use gpumart_inference::Route;

pub use self::{
    error::CallError,
    server::ModelServer,
    tokenizer::{TokenizerFolder, Tokenizers},
};
