//! Finds a model's tokenizer and chat template: in a folder that the user names, or on the hub.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_inference::Counter;
use gpumart_net::{Home, hub::Refused, read_text, replace_file};
use gpumart_storage::Access;
use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout},
};

const MAX_FILE_BYTES: u64 = 64 << 20;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a model's tokens are estimated before the hub is asked again.
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// A large tokenizer takes about 100 MB.
const MAX_LOADED: usize = 16;

/// A folder with a tokenizer, written `DIR`, or `MODEL=DIR` if it is for one model.
#[derive(Debug, Clone)]
pub struct TokenizerFolder {
    /// The model that it is for, or `None` for all.
    pub model: Option<String>,
    /// The folder, or its `tokenizer.json`.
    pub path: PathBuf,
}

impl FromStr for TokenizerFolder {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.split_once('=').filter(|_| !Path::new(text).exists()) {
            Some((model, path)) => Self { model: Some(model.into()), path: path.into() },
            None => Self { model: None, path: text.into() },
        })
    }
}

/// A model's counter, and when it was looked for.
type Slot = Arc<tokio::sync::Mutex<Option<(Arc<Counter>, Instant)>>>;

/// The counters of the models that one command uses.
pub struct Tokenizers {
    named: Vec<(Option<String>, Arc<Counter>)>,
    home: Home,
    loaded: Mutex<BTreeMap<String, Slot>>,
}

impl Tokenizers {
    /// Reads the folders. What comes from the hub is kept in `home`.
    pub fn new(folders: &[TokenizerFolder], home: &Home) -> anyhow::Result<Self> {
        let read = |TokenizerFolder { model, path }: &TokenizerFolder| {
            let folder = path.parent().filter(|_| path.is_file()).unwrap_or(path);
            let counter = read_folder(folder)
                .with_context(|| format!("cannot use the tokenizer in {}", path.display()))?;
            anyhow::Ok((model.clone(), Arc::new(counter)))
        };
        let mut named = folders.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        named.sort_by_key(|it| it.0.is_none());
        Ok(Self { named, home: home.clone(), loaded: Mutex::default() })
    }

    /// The counter of `NAME` or `NAME@REVISION`. It estimates if no tokenizer is found. The hub has
    /// none for a stand-in.
    pub async fn of(&self, model: &str, is_simulated: bool) -> Arc<Counter> {
        let (name, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_for = |own: &String| own.eq_ignore_ascii_case(name) || own == model;
        if let Some((_, counter)) = self.named.iter().find(|it| it.0.as_ref().is_none_or(is_for)) {
            return counter.clone();
        }
        if is_simulated {
            return Arc::default();
        }
        let slot = {
            let mut loaded = self.loaded.lock();
            if loaded.len() >= MAX_LOADED && !loaded.contains_key(model) {
                loaded.pop_first();
            }
            loaded.entry(model.into()).or_default().clone()
        };
        let mut slot = slot.lock().await;
        if let Some((counter, _)) =
            slot.as_ref().filter(|it| it.0.is_exact() || it.1.elapsed() < RETRY_AFTER)
        {
            return counter.clone();
        }
        let counter = Arc::new(self.download(name, revision).await.unwrap_or_else(|why| {
            if slot.is_none() {
                tracing::warn!("the tokens of {name} are only estimated, since it has no --tokenizer and {why:#}");
            }
            Counter::default()
        }));
        slot.insert((counter, Instant::now())).0.clone()
    }

    async fn download(&self, name: &str, revision: &str) -> anyhow::Result<Counter> {
        ensure!(name.contains('/'), "is no id on Hugging Face");
        let key = blake3::hash(format!("{}@{revision}", name.to_lowercase()).as_bytes()).to_hex();
        let folder = self.home.folder(&format!("tokenizers/{}", &key[..32]))?;
        let fetch = async || {
            let hub = Access::from_env().hub(true)?;
            // The tokenizer comes last, so a folder that has it is whole.
            for file in Counter::FILES.into_iter().rev() {
                match hub.read(hub.file_url(name, revision, &file.parse()?)).await {
                    Err(why) if why.is::<Refused>() && file != Counter::FILES[0] => {}
                    bytes => replace_file(&folder.join(file), bytes?)?,
                }
            }
            anyhow::Ok(())
        };
        if !folder.join(Counter::FILES[0]).exists() {
            let fetched =
                timeout(DOWNLOAD_TIMEOUT, fetch()).await.context("it takes too long").flatten();
            fetched.context("its tokenizer.json cannot be downloaded")?;
        }
        // What cannot be read is downloaded again at the next try.
        spawn_blocking(move || {
            read_folder(&folder).inspect_err(|_| _ = std::fs::remove_dir_all(&folder))
        })
        .await?
    }
}

fn read_folder(folder: &Path) -> anyhow::Result<Counter> {
    let [tokenizer, config, template] = Counter::FILES.map(|name| {
        let path = folder.join(name);
        path.exists()
            .then(|| {
                read_text(&path, MAX_FILE_BYTES)
                    .with_context(|| format!("its {name} cannot be read"))
            })
            .transpose()
    });
    Counter::read([tokenizer?.as_deref(), config?.as_deref(), template?.as_deref()])
}
