//! A file's mode, owner and group, as requests spell them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use crate::accounts;
use crate::api::{ApiError, Context};

/// A field is `None` if the request did not set it.
#[derive(Clone, Copy, Default)]
pub(super) struct Attributes {
    pub(super) mode: Option<u32>,
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
}

impl Attributes {
    /// An owner or a group is a name or, failing that, a number.
    pub(super) fn resolve(
        mode: Option<u32>,
        owner: Option<&str>,
        group: Option<&str>,
    ) -> Result<Self, ApiError> {
        Ok(Self {
            mode: mode.map(mode_bits).transpose()?,
            uid: owner.filter(|name| !name.is_empty()).map(uid).transpose()?,
            gid: group.filter(|name| !name.is_empty()).map(gid).transpose()?,
        })
    }

    pub(super) fn apply(self, path: &Path) -> io::Result<()> {
        if self.uid.is_some() || self.gid.is_some() {
            chown(path, self.uid, self.gid)?;
        }
        // After the owner, because changing that clears the set-id bits.
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
    }
}

/// The protocol writes octal digits as a decimal number: 755 means `rwxr-xr-x`.
fn mode_bits(digits: u32) -> Result<u32, ApiError> {
    u32::from_str_radix(&digits.to_string(), 8)
        .ok()
        .filter(|&bits| bits <= 0o7777)
        .ok_or_else(|| ApiError::invalid(format!("mode {digits} is not octal digits, such as 644")))
}

fn uid(owner: &str) -> Result<u32, ApiError> {
    let users = accounts::users().cannot("read /etc/passwd")?;
    let user = users.iter().find(|user| user.name == owner);
    user.map(|user| user.uid.as_raw())
        .or_else(|| accounts::parse_id(owner))
        .ok_or_else(|| ApiError::invalid(format!("owner {owner:?} is not in /etc/passwd")))
}

fn gid(name: &str) -> Result<u32, ApiError> {
    let groups = accounts::groups().cannot("read /etc/group")?;
    let group = groups.iter().find(|group| group.name == name);
    group
        .map(|group| group.gid.as_raw())
        .or_else(|| accounts::parse_id(name))
        .ok_or_else(|| ApiError::invalid(format!("group {name:?} is not in /etc/group")))
}
