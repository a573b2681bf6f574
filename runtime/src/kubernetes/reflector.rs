//! A copy of some of the cluster's objects, kept current by one watch.

use std::{collections::BTreeMap, fmt::Debug, pin::pin};

use futures::StreamExt;
use gpumart_protocol::Backoff;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Error, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::sleep};

use super::Cluster;

/// A watch is renewed this often, which detects an unresponsive server.
const WATCH_S: u32 = 120;
const BACKOFF: Backoff = Backoff::new(500, 8000);

/// The last known state of the watched objects.
pub struct Reflector<T> {
    /// The objects, keyed by `name` or `namespace/name`.
    pub items: BTreeMap<String, T>,
    /// `None` until the first answer. With an error, the items are as they were last seen.
    pub health: Option<Result<(), String>>,
}

impl<T> Default for Reflector<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), health: None }
    }
}

fn key(object: &impl Resource) -> String {
    object.namespace().map(|it| it + "/").unwrap_or_default() + &object.name_any()
}

impl Cluster {
    /// Keeps `digest` of each object current, for ever. Only a changed digest notifies receivers.
    pub async fn reflector<K, T: PartialEq>(
        &self,
        (api, filter): (Api<K>, watcher::Config),
        digest: impl Fn(K) -> T,
        reflector: &watch::Sender<Reflector<T>>,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (mut listed, mut failures) = (BTreeMap::new(), 0);
        loop {
            // A watcher emits no event on recovery, so after a failure a new one lists again.
            let mut events = pin!(watcher(api.clone(), filter.clone().timeout(WATCH_S)));
            let fault = loop {
                match events.next().await {
                    Some(Ok(Event::Init)) => listed.clear(),
                    Some(Ok(Event::InitApply(it))) => _ = listed.insert(key(&it), digest(it)),
                    Some(Ok(Event::InitDone)) => {
                        let items = std::mem::take(&mut listed);
                        reflector.send_replace(Reflector { items, health: Some(Ok(())) });
                        failures = 0;
                    }
                    Some(Ok(Event::Apply(it))) => {
                        let (key, item) = (key(&it), digest(it));
                        if reflector.borrow().items.get(&key) != Some(&item) {
                            reflector.send_modify(|copy| _ = copy.items.insert(key, item));
                        }
                    }
                    Some(Ok(Event::Delete(it))) => {
                        reflector.send_modify(|reflector| _ = reflector.items.remove(&key(&it)))
                    }
                    // The watcher restarts a broken or expired watch, and reports if that fails.
                    Some(Err(Error::WatchFailed(_))) => sleep(BACKOFF.pause(0)).await,
                    Some(Err(Error::WatchError(status))) if status.code == 410 => {}
                    Some(Err(Error::InitialListFailed(error) | Error::WatchStartFailed(error))) => {
                        break self.explain(&error);
                    }
                    Some(Err(other)) => break other.to_string(),
                    None => break "the watch has ended".to_owned(),
                }
            };
            reflector.send_modify(|reflector| reflector.health = Some(Err(fault)));
            sleep(BACKOFF.pause(failures)).await;
            failures += 1;
        }
    }
}
