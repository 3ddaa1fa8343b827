//! What depends on an image's user, whom Docker looks up only as the container starts.

use std::io;

use super::image::Image;
use crate::rootfs::{directories, patch::Patch};

/// The variables that go beneath the image's own. The OCI runtime finds any other user's home.
pub(super) fn variables(image: &Image) -> (String, String) {
    match is_root(image) {
        true => ("HOME".into(), "/root".into()),
        false => directories::env_file(),
    }
}

/// `user` is the uid and gid that Docker made of the image's setting.
pub(super) fn ensure(patch: &Patch, image: &Image, user: (u32, u32)) -> io::Result<()> {
    let given = [variables(image)].into_iter().chain(image.variables());
    let home = given.filter(|(name, _)| name == "HOME").last().map(|(_, home)| home);
    directories::ensure_standard(patch, user, home.or_else(|| home_of(patch, user.0)).as_deref())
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
