//! What a container has printed, from the file that the kubelet has its runtime write. Each line
//! there is a time, a stream, `F` or `P` for a full or partial line, and the text.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

const DIR: &str = "/var/log/pods";
/// The most that is read of a file, whose lines may be mostly prefix.
const MAX_READ: u64 = 16 << 20;

pub(super) fn tail(pod: &Pod, most: u64) -> Vec<u8> {
    let container = pod.spec.as_ref().and_then(|spec| spec.containers.first());
    let namespace = pod.namespace().unwrap_or_default();
    let uid = pod.uid().unwrap_or_default();
    let name = container.map_or("", |container| &container.name);
    let read = || {
        let mut file =
            File::open(format!("{DIR}/{namespace}_{}_{uid}/{name}/0.log", pod.name_any()))?;
        let wanted = most.saturating_mul(48).clamp(64 << 10, MAX_READ);
        let start = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(wanted)))?;
        let mut bytes = Vec::new();
        file.take(wanted).read_to_end(&mut bytes)?;
        Ok::<_, io::Error>(printed(&bytes, start > 0))
    };
    let mut text = read().unwrap_or_default();
    text.split_off(text.len().saturating_sub(most as usize))
}

fn printed(log: &[u8], is_cut: bool) -> Vec<u8> {
    let mut text = Vec::new();
    for line in log.split(|byte| *byte == b'\n').skip(is_cut.into()) {
        if let [_, _, tag, words] = Vec::from_iter(line.splitn(4, |byte| *byte == b' '))[..] {
            text.extend(words);
            text.extend(tag.starts_with(b"F").then_some(b'\n'));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_lines_are_joined_and_a_cut_one_is_left_out() {
        let log = b"T stdout F a b\nT stderr P c \nT stderr F d\nT stdout F \n";
        assert_eq!(printed(log, false), b"a b\nc d\n\n");
        assert_eq!(printed(&log[3..], true), b"c d\n\n");
    }
}
