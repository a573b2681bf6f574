//! Links a job's models into the cache in which Hugging Face's libraries look for them.
//!
//! The models are read-only, and the links are the job's own. So a library can still add to the cache.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use gpumart_protocol::Model;

/// Each variable that can place the cache, by precedence, and the path from there.
const PLACES: [(&str, &str); 5] = [
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
    ("HOME", ".cache/huggingface/hub"),
];
/// For a user who can write to none of those.
const LAST_PLACE: &str = "/dev/shm/huggingface";

/// Names the cache in the environment, so that it still counts if a script sets `HF_HOME`.
pub(super) fn link(env: &mut BTreeMap<OsString, OsString>, cwd: &Path) {
    let Some(json) = env.remove(OsStr::new(Model::VARIABLE)) else { return };
    let models: Vec<Model> = serde_json::from_slice(json.as_encoded_bytes()).unwrap_or_default();
    let home = PathBuf::from(env.get(OsStr::new("HOME")).cloned().unwrap_or_default());
    let place = |(name, rest): &(&str, &str)| {
        let start = Path::new(env.get(OsStr::new(name)).filter(|it| !it.is_empty())?);
        Some(cwd.join(start.strip_prefix("~").map_or(start.into(), |it| home.join(it))).join(rest))
    };
    let mut caches = PLACES.iter().filter_map(place).chain([LAST_PLACE.into()]);
    if let Some(cache) = caches.find(|cache| models.iter().all(|it| link_one(it, cache).is_ok())) {
        env.insert(PLACES[0].0.into(), cache.components().collect::<PathBuf>().into());
    }
}

fn link_one(model: &Model, cache: &Path) -> io::Result<()> {
    let in_parent = |path: PathBuf| fs::create_dir_all(path.with_file_name("")).map(|()| path);
    for name in [&model.repo, &model.name] {
        let folder = cache.join(format!("models--{}", name.replace('/', "--")));
        for file in walkdir::WalkDir::new(&model.path) {
            let file = file?;
            if let Some(inner) =
                file.path().strip_prefix(&model.path).ok().filter(|_| file.file_type().is_file())
            {
                let link = in_parent(folder.join("snapshots").join(&model.commit).join(inner))?;
                let _ = fs::remove_file(&link);
                symlink(file.path(), link)?;
            }
        }
        // Code that names no revision asks for `main`.
        for revision in [&*model.revision, "main"] {
            fs::write(in_parent(folder.join("refs").join(revision))?, &model.commit)?;
        }
    }
    Ok(())
}
