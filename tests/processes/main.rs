//! Whole `gpumart` processes against each other, on loopback. One binary, to link only once.

mod bad_input;
mod chain;
mod crowd;
mod demo;
mod gossip;
mod harness;
mod jobs;
mod lease_api;
mod leases;
mod nvml;
mod outside;
mod restarts;
