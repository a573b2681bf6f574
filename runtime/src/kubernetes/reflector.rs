//! A copy of some of the cluster's objects, kept current by one watch.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Error, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::sleep};

use super::Cluster;

/// A watch is renewed this often, which is how a server that has fallen silent is noticed.
const WATCH_S: u32 = 120;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(8);

pub(crate) struct Mirror<T> {
    /// By name, after any namespace and a slash.
    pub(crate) items: BTreeMap<String, T>,
    /// `None` until the first answer. With an error, the items are as they were last seen.
    pub(crate) health: Option<Result<(), String>>,
}

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), health: None }
    }
}

fn key(object: &impl Resource) -> String {
    object.namespace().map(|it| it + "/").unwrap_or_default() + &object.name_any()
}

impl Cluster {
    /// Keeps what `digest` makes of each object, for ever. A change that it leaves out wakes nobody.
    pub(crate) async fn mirror<K, T: PartialEq>(
        &self,
        (api, filter): (Api<K>, watcher::Config),
        digest: impl Fn(K) -> T,
        mirror: &watch::Sender<Mirror<T>>,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (mut listed, mut retry) = (BTreeMap::new(), FIRST_RETRY);
        loop {
            // A watcher that resumes says nothing of that, so after a fault a new one lists again.
            let mut events = pin!(watcher(api.clone(), filter.clone().timeout(WATCH_S)));
            let fault = loop {
                match events.next().await {
                    Some(Ok(Event::Init)) => listed.clear(),
                    Some(Ok(Event::InitApply(it))) => _ = listed.insert(key(&it), digest(it)),
                    Some(Ok(Event::InitDone)) => {
                        mirror.send_replace(Mirror {
                            items: std::mem::take(&mut listed),
                            health: Some(Ok(())),
                        });
                        retry = FIRST_RETRY;
                    }
                    Some(Ok(Event::Apply(it))) => {
                        let (key, item) = (key(&it), digest(it));
                        if mirror.borrow().items.get(&key) != Some(&item) {
                            mirror.send_modify(|mirror| _ = mirror.items.insert(key, item));
                        }
                    }
                    Some(Ok(Event::Delete(it))) => {
                        mirror.send_modify(|mirror| _ = mirror.items.remove(&key(&it)))
                    }
                    // A watch that is cut or has grown too old is begun again, and that may fail.
                    Some(Err(Error::WatchFailed(_))) => sleep(FIRST_RETRY).await,
                    Some(Err(Error::WatchError(status))) if status.code == 410 => {}
                    Some(Err(Error::InitialListFailed(error) | Error::WatchStartFailed(error))) => {
                        break self.explain(&error);
                    }
                    Some(Err(other)) => break other.to_string(),
                    None => break "the watch has ended".to_owned(),
                }
            };
            mirror.send_modify(|mirror| mirror.health = Some(Err(fault)));
            sleep(retry).await;
            retry = SLOWEST_RETRY.min(retry * 2);
        }
    }
}
