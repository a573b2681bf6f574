//! The flags of `provide` that sell a Kubernetes cluster.

use clap::Args;
use gpumart_protocol::Image;
use gpumart_runtime::{container::Containers, kubernetes::Kubernetes};

#[derive(Debug, Args)]
#[command(next_help_heading = "Kubernetes")]
pub(super) struct KubernetesFlags {
    /// Sell the nodes of a cluster (that of KUBECONFIG, or of this pod), and not this host
    #[arg(long, conflicts_with_all = ["simulate", "keep", "sell_in_use"])]
    #[arg(conflicts_with_all = ["engine", "cdi_dir", "bandwidth", "image_cache"])]
    pub(super) kubernetes: bool,
    /// Which nodes, by their labels. AMD's have amd.com/gpu.device-id
    #[arg(long, value_name = "SELECTOR", requires = "kubernetes")]
    #[arg(default_value = "nvidia.com/gpu.product")]
    selector: String,
    /// Where the leases' pods go
    #[arg(long, value_name = "NAME", requires = "kubernetes", default_value = "gpumart-leases")]
    namespace: String,
    /// A context of the kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    context: Option<String>,
    /// Sell nodes that have this taint too
    #[arg(long, value_name = "KEY", requires = "kubernetes", value_delimiter = ',')]
    tolerate: Vec<String>,
    /// An image of BusyBox, which carries gpumart into each pod
    #[arg(long, value_name = "REF", requires = "kubernetes", default_value = "busybox:1.37")]
    helper_image: Image,
    /// Sell volumes, as claims of this StorageClass. Every node that is sold must reach its disks
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    storage_class: Option<String>,
    /// Sell without proof that network policies work. Jobs may then reach the cluster's network
    #[arg(long, requires = "kubernetes")]
    allow_open_network: bool,
}

impl KubernetesFlags {
    pub(super) fn config(self, containers: Containers) -> Kubernetes {
        Kubernetes {
            context: self.context,
            selector: self.selector,
            namespace: self.namespace,
            tolerations: self.tolerate,
            helper_image: self.helper_image,
            allow_open_network: self.allow_open_network,
            storage_class: self.storage_class,
            containers,
        }
    }
}
