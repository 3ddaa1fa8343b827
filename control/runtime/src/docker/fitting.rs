//! The directories that programs expect and an image may lack, as the local runtime provides them.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use super::image::Image;
use crate::trust::Patch;

/// Where a user other than root keeps execd's file of variables.
const ENV_DIR: &str = "/run/sandgate";

/// The variables that go beneath the image's own. The OCI runtime finds any other user's home.
pub(super) fn variables(image: &Image) -> (String, String) {
    match is_root(image) {
        true => ("HOME".into(), "/root".into()),
        false => ("EXECD_ENVS".into(), format!("{ENV_DIR}/execd.env")),
    }
}

/// `user` is the uid and gid that Docker made of the image's setting.
pub(super) fn provide(patch: &Patch, image: &Image, user: (u32, u32)) -> io::Result<()> {
    let mut wanted = vec![("/tmp".to_owned(), (0, 0), 0o1777), ("/run".to_owned(), (0, 0), 0o755)];
    wanted.extend((!is_root(image)).then(|| (ENV_DIR.to_owned(), user, 0o755)));
    let given = [variables(image)].into_iter().chain(image.variables());
    let home = given.filter(|(name, _)| name == "HOME").last().map(|(_, home)| home);
    let home = home.or_else(|| home_of(patch, user.0)).filter(|home| home.starts_with('/'));
    wanted.extend(home.map(|home| (home, user, 0o700)));

    for (path, (uid, gid), mode) in wanted {
        let real = patch.resolve(Path::new(&path));
        if patch.has(&path) || real.is_some_and(|real| patch.layer.join(real).exists()) {
            continue;
        }
        let dir = patch.layer.join(patch.make_dir(&path)?);
        chown(&dir, Some(uid), Some(gid))?;
        fs::set_permissions(dir, Permissions::from_mode(mode))?;
    }
    Ok(())
}

fn is_root(image: &Image) -> bool {
    let user = image.config.user.as_deref().unwrap_or_default();
    matches!(user.split(':').next(), Some("" | "0" | "root"))
}

fn home_of(patch: &Patch, uid: u32) -> Option<String> {
    let passwd = patch.read_as_root("/etc/passwd")?;
    String::from_utf8_lossy(&passwd).lines().find_map(|line| {
        let [_, _, found, _, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        (found.parse() == Ok(uid)).then(|| home.to_owned())
    })
}
