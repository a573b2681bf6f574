//! The size-limited cache of images that leases have pulled, and the host's measured pull speed.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use bollard::{
    errors::Error,
    models::ImageSummary,
    query_parameters::{ListImagesOptions, RemoveImageOptions},
};
use gpumart_net::{http::ApiError, replace_file};
use gpumart_protocol::{Holdings, Image, MIB};

use super::{DockerConfig, Engine, status_of};

const SPEED_TTL: Duration = Duration::from_secs(6 * 3600);
/// A pull sets the speed only if it would take the whole time limit at this many bytes a second. A
/// smaller pull mostly measures round trips and retries, so it can only raise the speed.
const SAMPLE_MIN_SPEED: u64 = 50_000;

impl DockerConfig {
    fn speed_file(&self) -> PathBuf {
        self.image_index.with_file_name("pull-speed")
    }

    fn speed(&self) -> Option<u64> {
        let age = fs::metadata(self.speed_file()).ok()?.modified().ok()?.elapsed().ok()?;
        fs::read_to_string(self.speed_file()).ok()?.parse().ok().filter(|_| age < SPEED_TTL)
    }

    pub(super) fn record_speed(&self, bytes: u64, time: Duration) {
        let speed = (bytes as f64 / time.as_secs_f64()) as u64;
        let is_large = bytes >= self.settings.pull_limit_s.saturating_mul(SAMPLE_MIN_SPEED);
        if self.speed().map_or(is_large, |best| speed > best) {
            let _ = fs::write(self.speed_file(), speed.to_string());
        }
    }

    /// Refuses an image of this compressed size, if it would not fit or would come too slowly.
    pub(crate) async fn check_pull_time(&self, image: &Image, bytes: u64) -> Result<(), ApiError> {
        let (cache_mib, limit_s) = (self.settings.cache_mib, self.settings.pull_limit_s);
        if bytes > cache_mib.saturating_mul(MIB) {
            let why = format!("this host keeps images of up to {cache_mib} MiB");
            return Err(ApiError::conflict("image_too_large", why));
        }
        let seconds = self.speed().map_or(0, |speed| bytes / speed.max(1));
        if seconds <= limit_s || self.has_pulled(image).await {
            return Ok(());
        }
        let time = humantime::format_duration(Duration::from_secs(seconds));
        let why = format!("this host would take about {time} to pull {image}");
        Err(ApiError::conflict("too_slow", why))
    }

    /// Only images that leases pulled count, so that a quote reveals none of the operator's own.
    async fn has_pulled(&self, image: &Image) -> bool {
        let Ok(engine) = Engine::connect(self.clone()).await else { return false };
        let copies = self.settings.copies_of(image);
        let repositories = Vec::from_iter(copies.iter().chain([image]).map(Image::repository));
        let listed = engine.images().await.unwrap_or_default();
        // Images are pulled by digest, and another version of one mostly shares its layers.
        let is_ours = |name: &String| {
            name.parse::<Image>().is_ok_and(|it| repositories.contains(&it.repository()))
        };
        let mut related = listed.iter().filter(|it| it.repo_digests.iter().any(is_ours));
        related.any(|it| self.entry_of(&it.id).exists())
    }

    /// Holds a file for each public image's name, with the image that it last stood for.
    fn names(&self) -> PathBuf {
        self.image_index.with_file_name("image-names")
    }

    /// Notes a name that was pulled with no buyer's login.
    pub(super) fn note_public(&self, image: &Image, id: &str) {
        let path = self.names().join(format!("{:08x}", Holdings::image_id(image)));
        let _ = fs::create_dir_all(self.names()).and_then(|()| replace_file(&path, id));
    }

    /// The public images and models that leases have brought here.
    pub fn holdings(&self) -> Holdings {
        let read = |name: fs::DirEntry| {
            let id = u32::from_str_radix(name.file_name().to_str()?, 16).ok()?;
            if !self.entry_of(&fs::read_to_string(name.path()).ok()?).exists() {
                return fs::remove_file(name.path()).ok().and(None);
            }
            Some((name.metadata().ok()?.modified().ok()?, id))
        };
        let images = fs::read_dir(self.names()).into_iter().flatten().flatten().filter_map(read);
        let mut all = Vec::from_iter(images.chain(self.held_models()));
        all.sort();
        let mut ids = Vec::from_iter(all.iter().rev().take(Holdings::MAX_IDS).map(|it| it.1));
        ids.sort_unstable();
        Holdings { ids, bytes_per_s: self.speed() }
    }

    fn entry_of(&self, id: &str) -> PathBuf {
        self.image_index.join(id.trim_start_matches("sha256:"))
    }
}

impl Engine {
    pub(super) async fn images(&self) -> Result<Vec<ImageSummary>, Error> {
        self.docker.list_images(Some(ListImagesOptions { all: true, ..Default::default() })).await
    }

    /// Records an image's size in its index entry, whose mtime is its last use and which is locked
    /// while in use. The operator's own images get no entry, and so are never removed.
    pub(super) fn mark_used(&self, id: &str, bytes: u64, is_new: bool) -> io::Result<Option<File>> {
        let path = self.config.entry_of(id);
        if !is_new && !path.exists() {
            return Ok(None);
        }
        fs::write(&path, bytes.to_string())?;
        let entry = File::open(path)?;
        entry.lock_shared().map(|()| Some(entry))
    }

    /// Removes the least recently used images, until the rest fit or are in use.
    pub(crate) async fn trim_images(&self) {
        let read = |entry: fs::DirEntry| {
            let bytes: u64 = fs::read_to_string(entry.path()).ok()?.parse().ok()?;
            Some((entry.metadata().ok()?.modified().ok()?, bytes, entry.path()))
        };
        let entries = fs::read_dir(&self.config.image_index).into_iter().flatten().flatten();
        let mut entries: Vec<(SystemTime, u64, PathBuf)> = entries.filter_map(read).collect();
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, path) in entries {
            if total <= self.config.settings.cache_mib.saturating_mul(MIB) {
                return;
            }
            let unused = File::open(&path).ok().filter(|entry| entry.try_lock().is_ok());
            // Podman rejects a bare digest as a malformed name.
            let id = format!("sha256:{}", path.file_name().unwrap_or_default().display());
            if unused.is_some() && self.remove_image(&id).await {
                let _ = fs::remove_file(&path);
                total -= bytes;
            }
        }
    }

    /// Returns whether the image is gone. It does not force, since that could remove a container.
    async fn remove_image(&self, id: &str) -> bool {
        let found = self.docker.inspect_image(id).await.unwrap_or_default();
        let names = [found.repo_tags, found.repo_digests].into_iter().flatten().flatten();
        for name in names.chain([id.to_owned()]) {
            let _ = self.docker.remove_image(&name, None::<RemoveImageOptions>, None).await;
        }
        self.docker.inspect_image(id).await.is_err_and(|error| status_of(&error) == Some(404))
    }
}
