//! Removing files that a sandbox or an image has written.

use std::{fs, io, path::Path};

/// The tree may be deep enough to exhaust the stack or the descriptors of a recursive walk, so
/// directories are moved up to the top and emptied there. Nothing may be writing to it.
pub fn remove_tree(top: &Path) -> io::Result<()> {
    if !top.exists() {
        return Ok(());
    }
    let mut pending = vec![top.to_owned()];
    let mut moved = 0_u64;
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            if !entry.file_type()?.is_dir() {
                fs::remove_file(entry.path())?;
            } else if dir == top {
                pending.push(entry.path());
            } else {
                // An earlier, interrupted removal may have used the first names.
                let free = loop {
                    moved += 1;
                    let name = top.join(moved.to_string());
                    if !name.exists() {
                        break name;
                    }
                };
                fs::rename(entry.path(), &free)?;
                pending.push(free);
            }
        }
        if dir != top {
            fs::remove_dir(dir)?;
        }
    }
    fs::remove_dir(top)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{Mode, OFlags, mkdirat, open, openat, symlinkat};

    use super::*;

    #[test]
    fn a_very_deep_tree_goes_and_what_it_links_to_stays() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().join("top");
        let outside = scratch.path().join("outside");
        fs::create_dir_all(top.join("1")).unwrap();
        fs::create_dir_all(outside.join("kept")).unwrap();
        let mut dir = open(&top, OFlags::DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..25_000 {
            mkdirat(&dir, "d", Mode::RWXU).unwrap();
            dir = openat(&dir, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
        }
        symlinkat(&outside, &dir, "link").unwrap();
        drop(dir);

        remove_tree(&top).unwrap();
        assert!(!top.exists());
        assert!(outside.join("kept").exists());
    }
}
