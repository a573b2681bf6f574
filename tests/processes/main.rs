//! Whole `gpumart` processes against each other, on loopback. One binary, to link only once.

mod agent;
mod background;
mod bad_input;
mod chain;
mod crowd;
mod demo;
mod exact;
mod full_disk;
mod gateway;
mod gossip;
mod harness;
mod jobs;
mod kills;
mod lease_api;
mod leases;
mod nvml;
mod outside;
mod proxy;
mod real_chains;
mod reports;
mod restarts;
mod stock;
mod stored;
mod wallet;
