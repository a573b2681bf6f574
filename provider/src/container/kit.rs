//! This executable, in a form that runs in any image: with the host's own loader and libraries.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs::{self, File, Permissions},
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

const INSIDE: &str = "/.gpumart";

pub(super) struct Kit {
    /// What to mount, read-only, and where.
    pub(super) mounts: Vec<(PathBuf, String)>,
    /// What starts [`inside`](crate::inside).
    pub(super) command: Vec<String>,
}

/// Fills `folder`. It is mounted whole, so that an image can add nothing for the loader to find.
pub(super) fn pack(folder: &Path) -> io::Result<Kit> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    let (program, mut command) = (format!("{INSIDE}/gpumart"), Vec::new());
    for library in loaded_libraries() {
        let Some(name) = library.file_name().and_then(OsStr::to_str) else { continue };
        fs::copy(&library, folder.join(name))?;
        if name.starts_with("ld-") {
            command = vec![format!("{INSIDE}/{name}"), "--library-path".into(), INSIDE.into()];
        }
    }
    command.extend([program.clone(), "inside".to_owned()]);
    // The executable is large, so it is mounted over this and not copied.
    let empty = folder.join("gpumart");
    File::create(&empty)?;
    let mounts = vec![
        (folder.to_owned(), INSIDE.to_owned()),
        (std::env::current_exe()?, program),
        (empty, "/etc/ld.so.preload".to_owned()),
    ];
    Ok(Kit { mounts, command })
}

/// By the names that the loader looked for, which the kernel's list of mappings does not keep.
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
    // The first is the executable, and the kernel's own has no file.
    list.into_iter().skip(1).filter(|path| path.is_absolute()).collect()
}
