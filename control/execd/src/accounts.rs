//! Users and groups, from the sandbox's `/etc/passwd` and `/etc/group`.
//!
//! glibc would load NSS modules from the image, which a static binary cannot do. The files are
//! read for each look-up, because any command may add an account.

use std::io;
use std::path::Path;

use nix::unistd::{Gid, Uid};

use crate::disk;

pub(crate) struct User {
    pub(crate) name: String,
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
    pub(crate) home: String,
}

pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) gid: Gid,
    pub(crate) members: Vec<String>,
}

pub(crate) fn users() -> io::Result<Vec<User>> {
    read_table("/etc/passwd", |fields| match fields {
        [name, _, uid, gid, _, home, ..] => Some(User {
            name: name.to_string(),
            uid: Uid::from_raw(parse_id(uid)?),
            gid: Gid::from_raw(parse_id(gid)?),
            home: home.to_string(),
        }),
        _ => None,
    })
}

pub(crate) fn groups() -> io::Result<Vec<Group>> {
    read_table("/etc/group", |fields| match fields {
        [name, _, gid, members] => Some(Group {
            name: name.to_string(),
            gid: Gid::from_raw(parse_id(gid)?),
            members: members.split_terminator(',').map(String::from).collect(),
        }),
        _ => None,
    })
}

pub(crate) fn user(uid: Uid) -> io::Result<Option<User>> {
    Ok(users()?.into_iter().find(|user| user.uid == uid))
}

/// `primary`, and every group that lists the user.
pub(crate) fn memberships(user: Option<&User>, primary: Gid) -> io::Result<Vec<Gid>> {
    let mut gids = vec![primary];
    if let Some(user) = user {
        let joined = groups()?.into_iter().filter(|group| group.members.contains(&user.name));
        gids.extend(joined.map(|group| group.gid));
    }
    Ok(gids)
}

/// To the kernel, the highest value is not an id but "leave unchanged".
pub(crate) fn parse_id(digits: &str) -> Option<u32> {
    digits.parse().ok().filter(|&id| id != u32::MAX)
}

/// Malformed lines are passed over, as glibc does.
fn read_table<T>(path: &str, parse: fn(&[&str]) -> Option<T>) -> io::Result<Vec<T>> {
    let text = disk::read_settings(Path::new(path))?;
    let rows = text.lines().filter(|line| !line.starts_with('#'));
    Ok(rows.filter_map(|row| parse(&row.split(':').collect::<Vec<_>>())).collect())
}
