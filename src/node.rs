//! `gpumart node`.

use axum::Router;
use clap::Args;
use gpumart_buyer_cli::commands::Context;
use gpumart_net::server::Listener;
use gpumart_node::{DEFAULT_MAX_KEPT, Node, NodeOptions};
use libp2p::Multiaddr;
use serde_json::json;
use url::Url;

use crate::daemon;

pub(crate) const DEFAULT_PORT: u16 = 7420;

/// Run a node, which stores the book of offers and answers bids
#[derive(Debug, Args)]
pub(crate) struct NodeCommand {
    /// Where to serve the explorer and the HTTP API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    http: String,
    /// Where clients reach that API, if it is behind a TLS proxy
    #[arg(long, value_name = "URL", value_parser = daemon::public_url)]
    public_url: Option<Url>,
    /// A libp2p address to listen on [default: TCP and QUIC on port 7420, by IPv4 and IPv6, or any
    /// on a devnet]
    #[arg(long, value_name = "MULTIADDR")]
    listen: Vec<Multiaddr>,
    /// Do not relay connections for providers that cannot be dialed
    #[arg(long)]
    no_relay: bool,
    /// The most leases to pay for while their buyers are away
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_KEPT)]
    max_kept: usize,
    /// The most HTTP requests a second from each remote address, or 0 for no limit
    #[arg(long, value_name = "N", default_value_t = 50)]
    rate_limit: u32,
}

impl NodeCommand {
    pub(crate) async fn run(self, context: &Context) -> anyhow::Result<()> {
        let Context { home, network, json, .. } = context;
        let mut listener = Listener::bind(&self.http, network).await?;
        listener.public_url = self.public_url;
        let id = Node::id_of(home)?;
        let own = network.bootstrap_nodes().into_iter().find(|node| node.peer == id);
        let listen = match own.filter(|_| network.loopback_only) {
            _ if !self.listen.is_empty() => self.listen,
            // On a loopback network, a first node must listen where the network file says.
            Some(own) => own.addresses,
            None => network.default_node_listen(DEFAULT_PORT),
        };
        let options = NodeOptions { relays: !self.no_relay, max_kept: self.max_kept };
        let mut node = Node::start(home, network, &listen, options).await?;
        let http = listener.origin();
        node.serve(listener, Router::new(), self.rate_limit.try_into().ok());

        let line = json!({ "peer_id": node.peer_id(), "http": http, "addresses": node.addresses(), "gas_address": Node::gas_address(home)?.to_string() });
        let banner = format!("This node of {} has its explorer at {http}/", network.id);
        daemon::ready(&line, &banner, *json)?.await;
        node.stop().await;
        Ok(())
    }
}
