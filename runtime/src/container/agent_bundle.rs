//! Bundles this executable with the host's loader and libraries, so that it runs in any image.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use object::{Object, ObjectSegment, ReadCache, read::elf::NativeElfFile};

/// The loader loads the libraries that the image lists in this file, and no option disables that.
const PRELOAD_LIST: &[u8] = b"/etc/ld.so.preload\0";

pub(crate) struct AgentBundle {
    pub(crate) mounts: Vec<(PathBuf, String)>,
    /// The command that starts [`gpumart_guest::init`].
    pub(crate) command: Vec<String>,
}

/// Writes the bundle to `folder`. No code from the image may run before it or in its place, so the
/// whole folder is mounted, at a random path that no symlink or volume can predict.
pub(crate) fn pack(folder: &Path) -> io::Result<AgentBundle> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    let inside = format!("/.gpumart-{:016x}", rand::random::<u64>());
    let (program, mut command) = (format!("{inside}/gpumart"), Vec::new());
    for library in loaded_libraries() {
        let Some(name) = library.file_name().and_then(OsStr::to_str) else { continue };
        fs::copy(&library, folder.join(name))?;
        if name.starts_with("ld-") {
            disable_preloads(&folder.join(name))?;
            command = vec![format!("{inside}/{name}"), "--library-path".into(), inside.clone()];
        }
    }
    command.extend([program.clone(), "inside".to_owned()]);

    // It is large, so copy it only if an upgrade removed it or the image's user could not run it.
    let (own, mut mounts) = (std::env::current_exe()?, vec![(folder.to_owned(), inside)]);
    let mut copy = File::create(folder.join("gpumart"))?;
    if fs::metadata(&own).is_ok_and(|own| own.permissions().mode() & 0o005 == 0o005) {
        mounts.push((own, program));
    } else {
        io::copy(&mut File::open("/proc/self/exe")?, &mut copy)?;
        copy.set_permissions(Permissions::from_mode(0o755))?;
    }
    Ok(AgentBundle { mounts, command })
}

/// Like [`pack`], but also writes the bundle as a tar file, for a container on another machine.
pub(crate) fn archive(folder: &Path, to: &File) -> io::Result<AgentBundle> {
    let (bundle, mut archive) = (pack(folder)?, tar::Builder::new(to));
    for entry in fs::read_dir(folder)? {
        let (name, is_own) = entry.map(|it| (it.file_name(), it.file_name() == "gpumart"))?;
        let path = if is_own { "/proc/self/exe".into() } else { folder.join(&name) };
        let bytes = if is_own { loaded_bytes(&path)? } else { fs::metadata(&path)?.len() };
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes);
        header.set_mode(0o755);
        archive.append_data(&mut header, name, File::open(path)?.take(bytes))?;
    }
    archive.finish().map(|()| bundle)
}

/// Where an executable's last segment ends. Its symbols follow, which no loader reads.
fn loaded_bytes(path: &Path) -> io::Result<u64> {
    let file = ReadCache::new(File::open(path)?);
    let elf = NativeElfFile::parse(&file).map_err(io::Error::other)?;
    let ends = elf.segments().map(|it| it.file_range()).map(|(start, bytes)| start + bytes);
    Ok(ends.max().unwrap_or(0))
}

/// Blanks `PRELOAD_LIST` in our copy of the loader. A mount over that file could itself be covered.
fn disable_preloads(loader: &Path) -> io::Result<()> {
    let mut code = fs::read(loader)?;
    while let Some(at) = code.windows(PRELOAD_LIST.len()).position(|text| text == PRELOAD_LIST) {
        code[at] = 0;
    }
    fs::write(loader, code)
}

/// Asks the loader, because the kernel's list of mappings loses the names that were looked up.
#[allow(unsafe_code)]
fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record with a C string, and the list from below.
        let (name, list) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *list.cast::<Vec<PathBuf>>()) };
        list.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut list = Vec::<PathBuf>::new();
    // SAFETY: the list outlives the call, and only `note` touches it meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut list).cast()) };
    // The first entry is the executable, and the vDSO has no file.
    list.into_iter().skip(1).filter(|path| path.is_absolute()).collect()
}
