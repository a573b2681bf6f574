//! Finds a model's tokenizer and chat template: in a folder that the user names, or on the hub.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use gpumart_inference::Counter;
use gpumart_net::{Home, Network, hub::Refused, read_text, replace_file};
use gpumart_storage::Access;
use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout},
};

const MAX_FILE_BYTES: u64 = 64 << 20;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long after a failed download the hub is asked again.
const RETRY_AFTER: Duration = Duration::from_secs(60);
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

impl TokenizerFolder {
    /// Named in place of a folder, it has tokens estimated from characters.
    pub const NONE: &str = "none";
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

/// A model's counter or why it has none, and when it was looked for.
type Slot = Arc<tokio::sync::Mutex<Option<(Result<Arc<Counter>, String>, Instant)>>>;

/// The counters of the models that one command uses.
pub struct Tokenizers {
    named: Vec<(Option<String>, Arc<Counter>)>,
    home: Home,
    /// Whether tokens are estimated unasked, as on a network for stand-ins.
    pub(crate) may_estimate: bool,
    loaded: Mutex<BTreeMap<String, Slot>>,
}

impl Tokenizers {
    /// Reads the folders. What comes from the hub is kept in `home`.
    pub fn new(
        folders: &[TokenizerFolder],
        home: &Home,
        network: &Network,
    ) -> anyhow::Result<Self> {
        let read = |TokenizerFolder { model, path }: &TokenizerFolder| {
            if path == Path::new(TokenizerFolder::NONE) {
                return Ok((model.clone(), Arc::default()));
            }
            let folder = path.parent().filter(|_| path.is_file()).unwrap_or(path);
            let counter = read_folder(folder)
                .with_context(|| format!("cannot use the tokenizer in {}", path.display()))?;
            anyhow::Ok((model.clone(), Arc::new(counter)))
        };
        let mut named = folders.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        named.sort_by_key(|it| it.0.is_none());
        Ok(Self {
            named,
            home: home.clone(),
            may_estimate: network.allow_simulated,
            loaded: Mutex::default(),
        })
    }

    /// The counter of `NAME` or `NAME@REVISION`. The hub has none for a stand-in.
    pub async fn of(&self, model: &str, is_simulated: bool) -> anyhow::Result<Arc<Counter>> {
        let (name, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_for = |own: &String| own.eq_ignore_ascii_case(name) || own == model;
        if let Some((_, counter)) = self.named.iter().find(|it| it.0.as_ref().is_none_or(is_for)) {
            return Ok(counter.clone());
        }
        if is_simulated && self.may_estimate {
            return Ok(Arc::default());
        }
        let slot = {
            let mut loaded = self.loaded.lock();
            if loaded.len() >= MAX_LOADED && !loaded.contains_key(model) {
                loaded.pop_first();
            }
            loaded.entry(model.into()).or_default().clone()
        };
        let mut slot = slot.lock().await;
        let found = match slot.as_ref().filter(|it| it.0.is_ok() || it.1.elapsed() < RETRY_AFTER) {
            Some((found, _)) => found,
            None => {
                let found = self.download(name, revision).await.map_err(|why| format!("{why:#}"));
                if let Some(why) =
                    found.as_ref().err().filter(|_| slot.is_none() && self.may_estimate)
                {
                    tracing::warn!(
                        "the tokens of {name} are only estimated, since it has no --tokenizer and {why}"
                    );
                }
                &slot.insert((found.map(Arc::new), Instant::now())).0
            }
        };
        match found {
            Ok(counter) => Ok(counter.clone()),
            Err(_) if self.may_estimate => Ok(Arc::default()),
            Err(why) => bail!(
                "the tokens of {name} cannot be counted, since it has no --tokenizer and {why}. Pass a folder with its tokenizer.json, or `--tokenizer none` to trust the other side's counts"
            ),
        }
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
